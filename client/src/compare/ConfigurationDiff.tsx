import { Fragment } from 'react'
import { type Api, SIDES } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Collapsible } from '../ui/Collapsible.tsx'
import { Diff } from '../ui/Diff.tsx'
import { SideBadge } from '../ui/labels.tsx'

type Props = { comparison: Api['Comparison'] }
type FieldName = Api['FingerprintDifference']['field']

const FIELDS: FieldName[] = [
  'provider',
  'model',
  'effort',
  'preset',
  'tools',
  'systemPrompt',
  'instructions',
  'skills',
  'sandbox',
  'approval',
]

const FIELDS_BY_KIND = {
  file: 'instructions',
  'nested-file': 'instructions',
  'skill-description': 'skills',
  skill: 'skills',
} as const

function formatFingerprintField(fingerprint: Api['Fingerprint'], field: FieldName) {
  if (field === 'instructions' || field === 'skills') {
    if (!fingerprint.instructions) return t('configuration.unknown')
    const names = fingerprint.instructions.filter(({ kind }) => FIELDS_BY_KIND[kind] === field).map(({ name }) => name)
    return [...new Set(names)].join(', ') || '—'
  }
  if (field === 'tools')
    return fingerprint.toolsHash ? `${fingerprint.toolCount} · ${fingerprint.toolsHash.slice(0, 8)}` : '—'
  return (field === 'systemPrompt' ? fingerprint.systemPromptHash?.slice(0, 8) : fingerprint[field]) || '—'
}

const isInstructionField = (field: FieldName) => field === 'instructions' || field === 'skills'

/** Formats the fields and the instruction texts in which `fingerprint` differs from any of `fingerprints`. */
export function formatDistinctFields(fingerprint: Api['Fingerprint'], fingerprints: Api['Fingerprint'][]) {
  const fields = FIELDS.filter(
    (field) =>
      !isInstructionField(field) &&
      fingerprints.some((other) => formatFingerprintField(other, field) !== formatFingerprintField(fingerprint, field)),
  ).map((field) => `${t(`configuration.${field}`)}: ${formatFingerprintField(fingerprint, field)}`)
  const allInstructions = fingerprints.flatMap((other) => other.instructions ?? [])
  const instructions = (fingerprint.instructions ?? [])
    .filter(({ kind, name, textHash }) =>
      allInstructions.some((other) => other.kind === kind && other.name === name && other.textHash !== textHash),
    )
    .map(({ name, textHash }) => `${name}: ${textHash.slice(0, 8)}`)
  return [...fields, ...instructions].join(' · ')
}

function formatChangedField(comparison: Api['Comparison'], field: FieldName) {
  if (!isInstructionField(field))
    return SIDES.map((side) => formatFingerprintField(comparison[side].fingerprint, field)).join(' → ')
  const changes = comparison.instructionChanges.filter(({ source }) => FIELDS_BY_KIND[source] === field)
  return [...new Set(changes.map(({ name }) => name))].join(', ')
}

/** The configurations of both runs, with diffs of the system prompt, instructions, skills and tool definitions. */
export function ConfigurationDiff({ comparison }: Props) {
  const changedFields = comparison.fingerprint.map((difference) => difference.field)
  const summary = (
    <>
      <h3>{t('configuration.title')}</h3>
      {!changedFields.length && <span className="muted">{t('same')}</span>}
      <span className="flex-row wrap grow">
        {changedFields.map((field) => (
          <span key={field} className="tag truncate" data-tone="warning">
            {t(`configuration.${field}`)}: {formatChangedField(comparison, field)}
          </span>
        ))}
      </span>
    </>
  )
  return (
    <Collapsible summary={summary}>
      <table className="table fixed" aria-label={t('configuration.title')}>
        <thead>
          <tr>
            <td />
            {SIDES.map((side) => (
              <th key={side} scope="col">
                <SideBadge side={side} />
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {FIELDS.map((field) => (
            <tr key={field} className={changedFields.includes(field) ? 'changed-row' : undefined}>
              <th scope="row">
                {t(`configuration.${field}`)} {changedFields.includes(field) && '≠'}
              </th>
              {SIDES.map((side) => (
                <td key={side} className="mono">
                  {formatFingerprintField(comparison[side].fingerprint, field)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {comparison.systemPrompt && (
        <>
          <h4>{t('configuration.systemPrompt')}</h4>
          <Diff diff={comparison.systemPrompt} />
        </>
      )}
      {comparison.instructionChanges.map(({ source, name, kind, diff }) => (
        <Fragment key={`${source} ${name}`}>
          <h4>
            {t(`instruction.${source}`)} <code>{name}</code> <span className="muted">{t(`presence.${kind}`)}</span>
          </h4>
          {diff && <Diff diff={diff} />}
        </Fragment>
      ))}
      {comparison.toolChanges.length > 0 && (
        <div className="card">
          {comparison.toolChanges.map((change) => (
            <ToolChange key={change.name} change={change} />
          ))}
        </div>
      )}
    </Collapsible>
  )
}

function ToolChange({ change }: { change: Api['ToolChange'] }) {
  return (
    <Collapsible
      summary={
        <>
          <code>{change.name}</code>
          <span className="muted">{t(`presence.${change.kind}`)}</span>
        </>
      }
    >
      {!change.description.same && <Diff diff={change.description} />}
      {!change.parameters.same && <Diff diff={change.parameters} />}
    </Collapsible>
  )
}

/** The prompts of both runs, with a diff if they differ. */
export function PromptDiff({ comparison }: Props) {
  const { same } = comparison.prompt
  const summary = (
    <>
      <h3>{t('prompt.title')}</h3>
      {!same && (
        <span className="tag" data-tone="warning">
          {t('prompt.differs')}
        </span>
      )}
      <span className="muted truncate">{comparison.a.prompt.slice(0, 400)}</span>
    </>
  )
  return (
    <Collapsible summary={summary}>
      <div className="two-columns">
        {SIDES.map((side) => (
          <div key={side} className="flex-row align-start">
            <SideBadge side={side} />
            <p className="prose grow">{comparison[side].prompt}</p>
          </div>
        ))}
      </div>
      {!same && <Diff diff={comparison.prompt} />}
    </Collapsible>
  )
}
