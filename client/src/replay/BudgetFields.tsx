import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Field, NumberInput } from '../ui/fields.tsx'

/** The inputs for the token and time limits of `budget`. */
export function BudgetFields({ budget, onChange }: { budget: Api['Budget']; onChange(budget: Api['Budget']): void }) {
  const placeholder = t('replay.noLimit')
  return (
    <>
      <Field label={t('replay.budgetTokens')}>
        <NumberInput
          min={1}
          placeholder={placeholder}
          value={budget.tokens}
          onChange={(tokens) => onChange({ ...budget, tokens })}
        />
      </Field>
      <Field label={t('replay.budgetMinutes')}>
        <NumberInput
          min={0}
          step="any"
          placeholder={placeholder}
          value={budget.minutes}
          onChange={(minutes) => onChange({ ...budget, minutes })}
        />
      </Field>
    </>
  )
}
