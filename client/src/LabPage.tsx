import { useQuery } from '@tanstack/react-query'
import { type ReactNode, useRef } from 'react'
import { statusQuery } from './api/queries.ts'
import { ChecksDialog } from './checks/ChecksDialog.tsx'
import { CompareTab } from './compare/CompareTab.tsx'
import { t } from './locale/index.ts'
import { CellDialog } from './matrix/CellDialog.tsx'
import { MatrixTab } from './matrix/MatrixTab.tsx'
import { FillDialog } from './replay/FillDialog.tsx'
import { JobsTab, WatchedJob } from './replay/JobsTab.tsx'
import { createJobListQuery, useJobEvents } from './replay/jobs.ts'
import { ReplayDialog } from './replay/ReplayDialog.tsx'
import { DeleteDialog } from './runs/DeleteDialog.tsx'
import { DropZone } from './runs/DropZone.tsx'
import { ImportDialog } from './runs/ImportDialog.tsx'
import { ImportStatus } from './runs/ImportStatus.tsx'
import { MoveDialog } from './runs/MoveDialog.tsx'
import { PickDialog } from './runs/PickDialog.tsx'
import { openDialog, type Tab, useLabStore } from './state.ts'
import { Button } from './ui/Button.tsx'
import { EmptyState, ErrorNotice, Spinner } from './ui/Notice.tsx'
import { TabbedPage } from './ui/Tabs.tsx'

const TAB_PANELS = { compare: CompareTab, matrix: MatrixTab, jobs: JobsTab }

/** The interactive page: tabs, job progress and dialogs. `actions` adds controls to the header. */
export function LabPage({ actions }: { actions?: ReactNode }) {
  useJobEvents()
  const tab = useLabStore((state) => state.tab)
  const watchedJobId = useLabStore((state) => state.watched)
  const status = useQuery(statusQuery)
  // Compare timestamps, because a query clears its error during a refetch and the notice would flicker.
  const isUnavailable = status.errorUpdatedAt > status.dataUpdatedAt
  const isReady = status.data !== undefined && !isUnavailable
  const TabPanel = TAB_PANELS[tab]
  const tabs: [Tab, ReactNode][] = [
    ['compare', t('tab.compare')],
    ['matrix', t('tab.matrix')],
    ['jobs', <JobsTabLabel key="jobs" />],
  ]
  const headerActions = (
    <>
      {status.data?.attached === false && (
        <span className="tag" title={t('detached')}>
          {t('detached.short')}
        </span>
      )}
      {actions}
      <Button icon="plus" disabled={!isReady} onClick={() => openDialog({ kind: 'import' })}>
        {t('import')}
      </Button>
    </>
  )
  return (
    <DropZone>
      <TabbedPage
        title={t('name')}
        actions={headerActions}
        tabs={tabs}
        activeTab={tab}
        onSelect={(nextTab) => useLabStore.setState({ tab: nextTab })}
      >
        {isUnavailable && <UnavailableState error={status.error} />}
        {!isUnavailable && !isReady && <Spinner label={t('starting')} />}
        {isReady && (
          <>
            <ImportStatus />
            {watchedJobId && <WatchedJob key={watchedJobId} jobId={watchedJobId} hidden={tab === 'jobs'} />}
            <TabPanel />
          </>
        )}
      </TabbedPage>
      {isReady && <ActiveDialog />}
    </DropZone>
  )
}

function UnavailableState({ error }: { error: Error | null }) {
  const lastError = useRef(error)
  lastError.current = error ?? lastError.current
  return (
    <>
      <EmptyState title={t('unavailable.title')} hint={t('unavailable.hint')} />
      <ErrorNotice error={lastError.current} />
    </>
  )
}

function JobsTabLabel() {
  const runningCount = useQuery(createJobListQuery(0)).data?.jobs.filter((job) => job.state === 'running').length
  return (
    <>
      {t('tab.jobs')}{' '}
      {runningCount ? (
        <span className="tag" data-tone="info">
          {runningCount}
        </span>
      ) : null}
    </>
  )
}

function ActiveDialog() {
  const dialog = useLabStore((state) => state.dialog)
  switch (dialog?.kind) {
    case 'pick':
      return <PickDialog {...dialog} />
    case 'import':
      return <ImportDialog {...dialog} />
    case 'delete':
      return <DeleteDialog {...dialog} />
    case 'move':
      return <MoveDialog {...dialog} />
    case 'replay':
      return <ReplayDialog {...dialog} />
    case 'fill':
      return <FillDialog {...dialog} />
    case 'cell':
      return <CellDialog {...dialog} />
    case 'checks':
      return <ChecksDialog {...dialog} />
    default:
      return null
  }
}
