import type { ReactNode } from 'react'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { parseVariantKey } from '../variants.ts'
import { CellMetrics, getHeatMapStyle } from './CellMetrics.tsx'

type Task = Api['MatrixRow']
export type MatrixActions = {
  onOpenCell(task: Task, variant: string): void
  renderTaskActions(task: Task): ReactNode
  renderColumnActions(variant: Api['VariantTotal']): ReactNode
  renderEmptyCell(task: Task, variant: string): ReactNode
}

/** Returns the first non-empty value among the name, title, prompt and key of `task`. */
export const getTaskTitle = (task: Task) => task.name || task.title || task.prompt || task.key

/** The table of pass rates by task and variant. Without `actions` it is read-only, as in a report. */
export function HeatMap({ matrix: { tasks, variants }, actions }: { matrix: Api['Matrix']; actions?: MatrixActions }) {
  return (
    <div className="card heat-map">
      <table aria-label={t('tab.matrix')}>
        <thead>
          <tr>
            <th scope="col">{t('matrix.task')}</th>
            {variants.map((total) => (
              <ColumnHeader key={total.key} variant={total.key} headerActions={actions?.renderColumnActions(total)} />
            ))}
          </tr>
        </thead>
        <tbody>
          {tasks.map((task) => (
            <tr key={task.key}>
              <th scope="row">
                <span className="task-title" title={task.prompt}>
                  {getTaskTitle(task)}
                </span>
                {task.project && <small className="muted truncate task-project">{task.project}</small>}
                {actions
                  ? actions.renderTaskActions(task)
                  : task.unchecked && <small className="muted">{t('filter.unchecked')}</small>}
              </th>
              {variants.map(({ key }) => (
                <td key={key}>
                  <HeatMapCell task={task} variant={key} actions={actions} />
                </td>
              ))}
            </tr>
          ))}
        </tbody>
        {tasks.length > 1 && (
          <tfoot>
            <tr>
              <th scope="row">
                <span className="task-title">{t('matrix.allTasks')}</span>
                <small className="muted">{t('matrix.equalWeights')}</small>
              </th>
              {variants.map((total) => (
                <td key={total.key}>
                  <div className="cell total">
                    <CellMetrics totals={total} isAggregate />
                  </div>
                </td>
              ))}
            </tr>
          </tfoot>
        )}
      </table>
    </div>
  )
}

function ColumnHeader({ variant, headerActions }: { variant: string; headerActions: ReactNode }) {
  const { provider, model, effort, preset, label } = parseVariantKey(variant)
  const qualifiers = [effort !== 'default' && `@${effort}`, preset && `#${preset}`, label && `+${label}`].filter(
    Boolean,
  )
  return (
    <th scope="col" title={variant}>
      <div className="flex-row align-start compact">
        <span className="grow column-name">
          <small className="truncate">{provider}</small>
          <strong className="truncate">{model}</strong>
          <small className="truncate">{qualifiers.join(' ')}</small>
        </span>
        {headerActions}
      </div>
    </th>
  )
}

function HeatMapCell({ task, variant, actions }: { task: Task; variant: string; actions?: MatrixActions }) {
  const cell = task.cells[variant]
  if (!cell) return actions?.renderEmptyCell(task, variant) || <div className="cell cell-empty">—</div>
  const parts = Object.values(cell.parts)
  const currentPart = parts.length ? parts.find((part) => !part.differences?.length) : cell
  const metrics = (
    <CellMetrics
      totals={cell}
      hasMixedConfigurations={(currentPart?.fingerprints ?? 0) > 1}
      otherParts={parts.filter((part) => part !== currentPart)}
    />
  )
  if (!actions)
    return (
      <div className="cell" style={getHeatMapStyle(cell.rate, task.unchecked)}>
        {metrics}
      </div>
    )
  return (
    <button
      type="button"
      className="cell"
      style={getHeatMapStyle(cell.rate, task.unchecked)}
      aria-haspopup="dialog"
      onClick={() => actions.onOpenCell(task, variant)}
    >
      {metrics}
    </button>
  )
}
