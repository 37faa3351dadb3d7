import { keepPreviousData, useMutation, useQuery } from '@tanstack/react-query'
import { api, downloadFile, unwrapData } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { openDialog, usePersistedState } from '../state.ts'
import { Button, IconButton } from '../ui/Button.tsx'
import { SearchInput, useDebouncedValue } from '../ui/fields.tsx'
import { Icon } from '../ui/Icon.tsx'
import { EmptyState, ErrorNotice, QueryResult, StoreProblems } from '../ui/Notice.tsx'
import { Pagination } from '../ui/Pagination.tsx'
import { getTaskTitle, HeatMap, type MatrixActions } from './HeatMap.tsx'
import { PassRatePlot } from './PassRatePlot.tsx'

const TASKS_PER_PAGE = 30
const COMMAND_POLL_MS = 5000
const FILTERS = ['all', 'failing', 'flaky', 'could-not-run', 'unchecked', 'checked'] as const
type MatrixView = { search: string; only: (typeof FILTERS)[number]; offset: number }

const hasPendingResults = (matrix?: Api['Matrix']) =>
  matrix?.variants.some((variant) => variant.couldNotRun > 0) ?? false

/** The Matrix tab: task filters, the heat map and the pass rate plot. */
export function MatrixTab() {
  const [view, setView] = usePersistedState<MatrixView>('matrix', { search: '', only: 'all', offset: 0 })
  const [search] = useDebouncedValue(view.search)
  const queryParams = { ...view, search, limit: TASKS_PER_PAGE }
  const query = useQuery({
    queryKey: ['store', 'matrix', queryParams],
    queryFn: () => unwrapData(api.GET('/matrix', { params: { query: queryParams } })),
    placeholderData: keepPreviousData,
    refetchInterval: ({ state }) => hasPendingResults(state.data) && COMMAND_POLL_MS,
  })
  if (query.data?.total === 0 && !search && !view.search && view.only === 'all' && !query.isPlaceholderData) {
    return (
      <>
        <StoreProblems problems={query.data.problems} />
        <EmptyState title={t('matrix.empty')} hint={t('matrix.emptyHint')}>
          <Button appearance="primary" icon="plus" onClick={() => openDialog({ kind: 'import' })}>
            {t('import.session')}
          </Button>
        </EmptyState>
      </>
    )
  }
  return (
    <>
      <div className="flex-row">
        <SearchInput
          label={t('matrix.search')}
          value={view.search}
          onChange={(text) => setView({ ...view, search: text, offset: 0 })}
        />
        {query.data && (
          <span className="muted no-shrink">
            {t('matrix.tasks', { n: query.data.total })} × {t('matrix.variants', { n: query.data.variants.length })}
          </span>
        )}
        <select
          aria-label={t('matrix.filter')}
          value={view.only}
          onChange={({ target }) => setView({ ...view, only: target.value as MatrixView['only'], offset: 0 })}
        >
          {FILTERS.map((filter) => (
            <option key={filter} value={filter}>
              {t(`filter.${filter}`)}
            </option>
          ))}
        </select>
      </div>
      <QueryResult query={query}>
        {(matrix) => (
          <>
            <StoreProblems problems={matrix.problems} />
            {matrix.tasks.length ? (
              <LiveHeatMap matrix={matrix} filter={{ search, only: view.only }} />
            ) : (
              <EmptyState title={t('noMatch')} />
            )}
            <Pagination
              offset={view.offset}
              pageSize={TASKS_PER_PAGE}
              total={matrix.total}
              onChange={(offset) => setView({ ...view, offset })}
            />
            <PassRatePlot variants={matrix.variants} />
          </>
        )}
      </QueryResult>
    </>
  )
}

function openFillDialog(rows: Api['MatrixRow'][], variants: string[]) {
  const tasks = rows.map((row) => ({ key: row.key, title: getTaskTitle(row).slice(0, 100), run: row.replayFrom }))
  openDialog({ kind: 'fill', target: { tasks, variants } })
}

function LiveHeatMap({ matrix, filter }: { matrix: Api['Matrix']; filter: Omit<MatrixView, 'offset'> }) {
  const isAttached = useIsAttached()
  const downloadMutation = useMutation({
    mutationFn: (key: string) =>
      downloadFile(api.GET('/tasks/{task_key}/suite', { params: { path: { task_key: key } }, parseAs: 'blob' })),
  })
  const fillColumnMutation = useMutation({
    async mutationFn(variant: string) {
      const { tasks } = await unwrapData(api.GET('/matrix', { params: { query: { ...filter, limit: matrix.total } } }))
      openFillDialog(
        tasks.filter((task) => !task.cells[variant]),
        [variant],
      )
    },
  })
  const actions: MatrixActions = {
    onOpenCell: (task, variant) =>
      openDialog({ kind: 'cell', cell: { taskKey: task.key, variant, title: getTaskTitle(task) } }),
    renderTaskActions(task) {
      const missingVariants = matrix.variants.map(({ key }) => key).filter((key) => !task.cells[key])
      return (
        <span className="flex-row compact task-tools">
          <Button
            appearance="subtle"
            icon="checks"
            data-tone={task.problem ? 'danger' : task.unchecked ? 'warning' : undefined}
            title={task.unchecked ? t('checks.noneHint') : undefined}
            onClick={() =>
              openDialog({ kind: 'checks', taskKey: task.key, run: task.replayFrom, title: getTaskTitle(task) })
            }
          >
            {task.problem
              ? t('checks.unreadable')
              : task.unchecked
                ? t('checks.add')
                : t('checks.count', { n: task.checks })}
          </Button>
          <span className="grow" />
          {isAttached && (
            <IconButton
              icon="play"
              label={t('matrix.replayTask')}
              onClick={() => openDialog({ kind: 'replay', target: { run: task.replayFrom } })}
            />
          )}
          {isAttached && missingVariants.length > 0 && (
            <IconButton
              icon="plus"
              label={t('matrix.fillRow')}
              onClick={() => openFillDialog([task], missingVariants)}
            />
          )}
          <IconButton
            icon="download"
            label={t('matrix.download')}
            disabled={downloadMutation.isPending}
            onClick={() => downloadMutation.mutate(task.key)}
          />
        </span>
      )
    },
    renderColumnActions: ({ key, tasks }) =>
      isAttached &&
      tasks < matrix.total && (
        <IconButton
          icon="plus"
          label={t('matrix.fillColumn')}
          disabled={fillColumnMutation.isPending}
          onClick={() => fillColumnMutation.mutate(key)}
        />
      ),
    renderEmptyCell: (task, variant) =>
      isAttached && (
        <button type="button" className="cell cell-empty" onClick={() => openFillDialog([task], [variant])}>
          <Icon name="play" size={12} />
          {t('matrix.fillCell')}
        </button>
      ),
  }
  return (
    <>
      <ErrorNotice error={downloadMutation.error ?? fillColumnMutation.error} />
      <HeatMap matrix={matrix} actions={actions} />
    </>
  )
}
