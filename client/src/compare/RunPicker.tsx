import { useQuery } from '@tanstack/react-query'
import { createGradeQuery, createRunQuery, useIsAttached } from '../api/queries.ts'
import type { Api, Side } from '../api/types.ts'
import { SessionLink } from '../dsh/SessionLink.tsx'
import { t } from '../locale/index.ts'
import { openDialog } from '../state.ts'
import { Button, IconButton } from '../ui/Button.tsx'
import { Icon } from '../ui/Icon.tsx'
import { ErrorNotice } from '../ui/Notice.tsx'
import { GradeSummary, getRunTitle, RunCard, RunHeading } from './RunCard.tsx'

/** The card for the run `runId` on one `side` of the comparison. Clicking it opens the run selection dialog. */
export function RunPicker({ side, runId }: { side: Side; runId: string | null }) {
  const runQuery = useQuery({ ...createRunQuery(runId ?? ''), enabled: runId !== null })
  const gradeQuery = useQuery({ ...createGradeQuery(runId ?? ''), enabled: runQuery.isSuccess })
  const run = runQuery.data
  return (
    <RunCard side={side} actions={run && <RunActions run={run} />}>
      <button
        type="button"
        className="picker flex-row"
        aria-haspopup="dialog"
        aria-description={t(`pick.${side}`)}
        onClick={() => openDialog({ kind: 'pick', side })}
      >
        {run ? (
          <RunHeading run={{ ...run, endReason: run.replay?.endReason ?? run.turns.at(-1)?.reason ?? null }} />
        ) : (
          <span className="grow muted">{runId ?? t(`pick.${side}`)}</span>
        )}
        <Icon name="down" />
      </button>
      <ErrorNotice error={run ? null : runQuery.error} />
      {gradeQuery.data ? <GradeSummary grade={gradeQuery.data} /> : <ErrorNotice error={gradeQuery.error} />}
    </RunCard>
  )
}

function RunActions({ run }: { run: Api['Run'] }) {
  const isAttached = useIsAttached()
  return (
    <span className="flex-row compact">
      {isAttached && (
        <Button appearance="subtle" icon="play" onClick={() => openDialog({ kind: 'replay', target: { run: run.id } })}>
          {t('replay')}
        </Button>
      )}
      <Button
        appearance="subtle"
        icon="checks"
        onClick={() => openDialog({ kind: 'checks', taskKey: run.taskKey, run: run.id, title: getRunTitle(run) })}
      >
        {t('checks')}
      </Button>
      {run.session.source !== 'atif' && <SessionLink sessionId={run.session.id} />}
      <IconButton
        icon="move"
        label={t('move.title')}
        onClick={() => openDialog({ kind: 'move', run: run.id, taskKey: run.taskKey, title: getRunTitle(run) })}
      />
      <IconButton
        icon="trash"
        label={t('delete.title')}
        onClick={() => openDialog({ kind: 'delete', run: run.id, title: getRunTitle(run) })}
      />
    </span>
  )
}
