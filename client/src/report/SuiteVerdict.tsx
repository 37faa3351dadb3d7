import type { ReactNode } from 'react'
import type { Api } from '../api/types.ts'
import { formatCompactNumber, formatDuration, formatPercent } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { MetricList, StateTag } from '../ui/labels.tsx'
import { WarningNotes } from '../ui/Notice.tsx'

const formatPercentagePoints = (fraction: number) => `${fraction > 0 ? '+' : ''}${Math.round(fraction * 100)}`

const formatDifference = ({ estimate, low, high }: { estimate: number; low: number; high: number }) =>
  `${formatPercentagePoints(estimate)} (${formatPercentagePoints(low)} … ${formatPercentagePoints(high)})`

type ComparisonButtonRenderer = (task: Api['TaskVerdict']) => ReactNode

/** The verdict of `suite` by candidate and task. `renderComparisonButton` renders the last column of a task row. */
export function SuiteVerdict({
  suite,
  renderComparisonButton,
}: {
  suite: Api['SuiteResult']
  renderComparisonButton: ComparisonButtonRenderer
}) {
  const { verdict, notes, matrix } = suite
  const uncheckedTasks = new Set(matrix.tasks.filter((task) => task.unchecked).map((task) => task.name))
  const allUnchecked = verdict.tasks.every(({ task }) => uncheckedTasks.has(task))
  return (
    <>
      <div className="flex-row verdict">
        <StateTag state={verdict.verdict} unchecked={allUnchecked} />
        {verdict.baseline && <span className="muted">{t('verdict.baseline', { name: verdict.baseline })}</span>}
      </div>
      <WarningNotes notes={notes} />
      {verdict.candidates.map((candidate) => (
        <section key={candidate.variant} className="card" aria-label={candidate.variant}>
          <header className="flex-row">
            <h3 className="truncate">{candidate.variant}</h3>
            <StateTag state={candidate.verdict} unchecked={allUnchecked} />
          </header>
          <div className="stack padded">
            {candidate.reasons.map((reason) => (
              <p key={reason}>{reason}</p>
            ))}
            <CandidateMetrics candidate={candidate} />
            <WarningNotes notes={candidate.caveats} />
          </div>
          <TaskVerdictTable
            tasks={verdict.tasks.filter((task) => task.variant === candidate.variant)}
            hasBaseline={verdict.baseline !== null}
            uncheckedTasks={uncheckedTasks}
            renderComparisonButton={renderComparisonButton}
          />
        </section>
      ))}
    </>
  )
}

function CandidateMetrics({
  candidate: { passRate, difference, tokens, durationMs },
}: {
  candidate: Api['CandidateVerdict']
}) {
  const metrics = [
    [
      t('matrix.passRate'),
      difference
        ? `${formatPercent(difference.baselineRate)} → ${formatPercent(difference.rate)}`
        : passRate !== null && formatPercent(passRate),
    ],
    [t('verdict.change'), difference && formatDifference(difference)],
    [t('plot.tokens'), tokens && `${formatCompactNumber(tokens.baseline)} → ${formatCompactNumber(tokens.candidate)}`],
    [
      t('cell.meanDuration'),
      durationMs && `${formatDuration(durationMs.baseline)} → ${formatDuration(durationMs.candidate)}`,
    ],
  ].filter(([, value]) => value)
  return metrics.length > 0 && <MetricList metrics={metrics} />
}

type TaskVerdictTableProps = {
  tasks: Api['TaskVerdict'][]
  hasBaseline: boolean
  uncheckedTasks: Set<string | null>
  renderComparisonButton: ComparisonButtonRenderer
}

function TaskVerdictTable({ tasks, hasBaseline, uncheckedTasks, renderComparisonButton }: TaskVerdictTableProps) {
  const formatTrialCounts = ({ passed, failed, notRun }: Api['TrialCounts']) =>
    `${passed}/${passed + failed}${notRun ? ` · ${t('matrix.couldNotRun', { n: notRun })}` : ''}`
  return (
    <table className="table">
      <thead>
        <tr>
          <th scope="col">{t('matrix.task')}</th>
          <th scope="col">{t('tab.verdict')}</th>
          {hasBaseline && <th scope="col">{t('side.a')}</th>}
          <th scope="col">{t('side.b')}</th>
          <th scope="col">{t('tab.compare')}</th>
        </tr>
      </thead>
      <tbody>
        {tasks.map((taskVerdict) => (
          <tr key={taskVerdict.task}>
            <th scope="row">{taskVerdict.task}</th>
            <td>
              <StateTag state={taskVerdict.finding} unchecked={uncheckedTasks.has(taskVerdict.task)} />
            </td>
            {hasBaseline && <td>{taskVerdict.baseline ? formatTrialCounts(taskVerdict.baseline) : '—'}</td>}
            <td>{formatTrialCounts(taskVerdict.trials)}</td>
            <td>{renderComparisonButton(taskVerdict)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  )
}
