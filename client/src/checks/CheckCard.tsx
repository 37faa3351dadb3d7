import { t, translateName } from '../locale/index.ts'
import { IconButton } from '../ui/Button.tsx'
import { Checkbox, Field, NumberInput } from '../ui/fields.tsx'
import { renderInlineCode } from '../ui/labels.tsx'
import { type CheckDraft, type CheckField, getCheckFields, type JsonSchema } from './schema.ts'

type Props = { check: CheckDraft; schema?: JsonSchema; onChange(check: CheckDraft): void; onRemove(): void }

/** The form for one `check`, with an input for each field of its `schema`. */
export function CheckCard({ check, schema, onChange, onRemove }: Props) {
  const fields = getCheckFields(schema)
  const renderField = (field: CheckField) => (
    <CheckFieldInput
      key={field.name}
      field={field}
      value={check[field.name]}
      onChange={(value) => onChange({ ...check, [field.name]: value })}
    />
  )
  return (
    <fieldset className="card check" aria-label={translateName('check', check.type)}>
      <div className="flex-row">
        <h4 className="grow">{translateName('check', check.type)}</h4>
        {fields.filter((field) => field.type === 'boolean').map(renderField)}
        <IconButton icon="trash" label={t('checks.remove')} onClick={onRemove} />
      </div>
      <p className="muted small">{renderInlineCode(schema?.description ?? '')}</p>
      <div className="fields">{fields.filter((field) => field.type !== 'boolean').map(renderField)}</div>
    </fieldset>
  )
}

function CheckFieldInput({
  field,
  value,
  onChange,
}: {
  field: CheckField
  value: unknown
  onChange(value: unknown): void
}) {
  const { type, required } = field
  const label = translateName('field', field.name)
  const hint = field.description ?? ''
  if (type === 'boolean') {
    return (
      <Checkbox title={hint} checked={Boolean(value ?? field.default)} onChange={onChange}>
        {label}
      </Checkbox>
    )
  }
  return (
    <Field label={label} hint={hint}>
      {type === 'integer' || type === 'number' ? (
        <NumberInput
          required={required}
          min={field.minimum}
          max={field.maximum}
          step={type === 'number' ? 'any' : 1}
          placeholder={`${field.default ?? ''}`}
          value={value as number}
          onChange={onChange}
        />
      ) : (
        <textarea
          className="mono"
          rows={1}
          spellCheck={false}
          required={required && type !== 'array'}
          placeholder={type === 'array' ? t('checks.onePerLine') : undefined}
          value={[value ?? ''].flat().join('\n')}
          onChange={({ target }) => onChange(type === 'array' ? target.value.split('\n') : target.value)}
        />
      )}
    </Field>
  )
}
