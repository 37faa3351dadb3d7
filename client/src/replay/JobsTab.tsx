import { useQuery } from '@tanstack/react-query'
import { useEffect, useState } from 'react'
import { invalidateStoreQueries } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import { t } from '../locale/index.ts'
import { useLabStore } from '../state.ts'
import { IconButton } from '../ui/Button.tsx'
import { EmptyState, QueryResult } from '../ui/Notice.tsx'
import { Pagination } from '../ui/Pagination.tsx'
import { JobCard } from './JobCard.tsx'
import { createJobListQuery, createJobQuery, JOBS_PER_PAGE } from './jobs.ts'

/** The Replays tab: a paginated list of jobs. */
export function JobsTab() {
  const isAttached = useIsAttached()
  const [offset, setOffset] = useState(0)
  return (
    <QueryResult query={useQuery(createJobListQuery(offset))}>
      {({ jobs, total }) => (
        <>
          {!total && <EmptyState title={t('jobs.empty')} hint={t(isAttached ? 'jobs.emptyHint' : 'detached')} />}
          {jobs.map((job) => (
            <JobCard key={job.id} job={job} />
          ))}
          <Pagination offset={offset} pageSize={JOBS_PER_PAGE} total={total} onChange={setOffset} />
        </>
      )}
    </QueryResult>
  )
}

const clearWatchedJob = () => useLabStore.setState({ watched: null })

/**
 * The card of the job `jobId`, which this browser tab started. When a single-trial job finishes, its run is selected as
 * B, or as A if the trial has no baseline.
 */
export function WatchedJob({ jobId, hidden }: { jobId: string; hidden: boolean }) {
  const query = useQuery(createJobQuery(jobId))
  const job = query.data
  useEffect(() => {
    const [trial, ...otherTrials] = job?.trials ?? []
    if (job?.state !== 'finished' || !trial?.runId || otherTrials.length) return
    const { baselineId, runId } = trial
    useLabStore.setState({ a: baselineId ?? runId, b: baselineId && runId, watched: null })
    invalidateStoreQueries()
  }, [job])
  if (!job || hidden) return null
  return <JobCard job={job} actions={<IconButton icon="close" label={t('dismiss')} onClick={clearWatchedJob} />} />
}
