import type { UseQueryResult } from '@tanstack/react-query'
import type { ReactNode } from 'react'
import { ApiError } from '../api/client.ts'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Button } from './Button.tsx'
import { Icon } from './Icon.tsx'
import { renderInlineCode } from './labels.tsx'

/** A message box with an optional `action`. The `danger` tone gives it the alert role. */
export function Notice({
  tone,
  action,
  children,
}: {
  tone?: 'warning' | 'danger'
  action?: ReactNode
  children: ReactNode
}) {
  return (
    <div className="notice" data-tone={tone} role={tone === 'danger' ? 'alert' : undefined}>
      <div className="grow">{children}</div>
      {action}
    </div>
  )
}

/** The message of `error` and, for an `ApiError`, its remedy. Renders nothing for `null`. */
export function ErrorNotice({ error, action }: { error: Error | null; action?: ReactNode }) {
  if (!error) return null
  return (
    <Notice tone="danger" action={action}>
      <strong>{error.message}</strong> {error instanceof ApiError && renderInlineCode(error.remedy)}
    </Notice>
  )
}

/** The cause and remedy of `fault`, if it is set. */
export function FaultNotice({ fault }: { fault: Api['Fault'] | null | undefined }) {
  if (!fault) return null
  return (
    <Notice tone="warning">
      <strong>{fault.cause}</strong> {renderInlineCode(fault.remedy)}
    </Notice>
  )
}

/** The deduplicated `notes` as one warning. */
export function WarningNotes({ notes }: { notes: string[] }) {
  if (!notes.length) return null
  return (
    <Notice tone="warning">
      {[...new Set(notes)].map((note) => (
        <p key={note}>{note}</p>
      ))}
    </Notice>
  )
}

/** The number of unreadable store files in `problems`, and the first error. */
export function StoreProblems({ problems }: { problems: Api['FileProblem'][] }) {
  const [firstProblem] = problems
  return firstProblem ? (
    <WarningNotes notes={[t('problems', { n: problems.length }), `${firstProblem.message} ${firstProblem.remedy}`]} />
  ) : null
}

/** A loading indicator with a `label`. */
export function Spinner({ label = t('loading') }: { label?: string }) {
  return (
    <div className="loading" role="status">
      <span className="spinner" />
      {label}
    </div>
  )
}

/** A placeholder for a view without content. `children` are its actions. */
export function EmptyState({ title, hint, children }: { title: string; hint?: string; children?: ReactNode }) {
  return (
    <div className="empty-state">
      <Icon name="flask" size={32} />
      <h2>{title}</h2>
      {hint && <p>{hint}</p>}
      {children && <div className="flex-row">{children}</div>}
    </div>
  )
}

/** Renders the loading, error and data states of `query`. The last data remains visible if a refetch fails. */
export function QueryResult<T>({ query, children }: { query: UseQueryResult<T>; children: (data: T) => ReactNode }) {
  if (query.data === undefined && !query.error) return <Spinner />
  return (
    <>
      <ErrorNotice error={query.error} action={<Button onClick={() => query.refetch()}>{t('retry')}</Button>} />
      {query.data !== undefined && children(query.data)}
    </>
  )
}
