import { useQuery } from '@tanstack/react-query'
import { api, unwrapData } from '../api/client.ts'
import type { Check } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { IconButton } from '../ui/Button.tsx'
import { formatCheck } from './format.ts'

/** The checks suggested for the run `runId`, excluding those already in `checks`. */
export function CheckSuggestions({
  runId,
  checks,
  onAdd,
}: {
  runId: string
  checks: Check[]
  onAdd(check: Check): void
}) {
  const { data, error } = useQuery({
    queryKey: ['store', 'suggestions', runId],
    queryFn: () => unwrapData(api.GET('/runs/{run_id}/suggestions', { params: { path: { run_id: runId } } })),
  })
  const existingLabels = checks.map(formatCheck)
  const newSuggestions = data?.suggestions.filter(({ check }) => !existingLabels.includes(formatCheck(check))) ?? []
  if (!newSuggestions.length && !error) return null
  return (
    <section className="stack" aria-label={t('checks.suggestions')}>
      <h4>{t('checks.suggestions')}</h4>
      {error && <p className="muted small">{error.message}</p>}
      <ul className="results">
        {newSuggestions.map(({ check, reason }) => (
          <li key={formatCheck(check)} className="flex-row align-start">
            <div className="grow">
              {formatCheck(check)}
              <p className="muted small">{reason}</p>
            </div>
            <IconButton
              icon="plus"
              label={t('checks.addThis', { check: formatCheck(check) })}
              onClick={() => onAdd(check)}
            />
          </li>
        ))}
      </ul>
    </section>
  )
}
