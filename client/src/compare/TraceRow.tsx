import { type Api, SIDES } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { IconButton } from '../ui/Button.tsx'
import { type Row, STATUS_GLYPHS, shortenPaths } from './rows.ts'

const INDENT_PX = 14

type Props = {
  row: Row
  ariaRowIndex: number
  isCurrent: boolean
  isDetailOpen: boolean
  isCollapsed: boolean
  nestedCounts?: { callCount: number; differenceCount: number }
  onToggleDetail(): void
  onToggleNested(): void
}

/** One aligned pair of tool calls. `nestedCounts` is set only if `row` has nested calls. */
export function TraceRow({
  row,
  ariaRowIndex,
  isCurrent,
  isDetailOpen,
  isCollapsed,
  nestedCounts,
  onToggleDetail,
  onToggleNested,
}: Props) {
  return (
    <div
      role="row"
      aria-rowindex={ariaRowIndex}
      aria-current={isCurrent}
      className="trace-row"
      data-status={row.status}
      data-baseline-variation={row.usual}
    >
      <span role="cell">
        <span className="glyph" aria-hidden="true">
          {STATUS_GLYPHS[row.status]}
        </span>
        <span className="truncate">{t(`status.${row.status}`)}</span>
        {row.usual && <small>{t('trace.baselineVariation')}</small>}
      </span>
      <span role="cell" style={{ paddingLeft: Math.min(row.depth ?? 0, 4) * INDENT_PX }}>
        <button
          type="button"
          className="row-toggle mono truncate"
          title={row.name}
          aria-expanded={isDetailOpen}
          onClick={onToggleDetail}
        >
          {row.name}
        </button>
        {nestedCounts && (
          <IconButton
            icon={isCollapsed ? 'right' : 'down'}
            label={t('trace.nested', { n: nestedCounts.callCount, differing: nestedCounts.differenceCount })}
            aria-expanded={!isCollapsed}
            onClick={onToggleNested}
          />
        )}
        {nestedCounts && isCollapsed && (
          <span className="tag" data-tone={nestedCounts.differenceCount ? 'warning' : undefined}>
            {nestedCounts.callCount}
          </span>
        )}
      </span>
      {SIDES.map((side) => (
        <CallCell key={side} call={row[side]} />
      ))}
    </div>
  )
}

function CallCell({ call }: { call?: Api['RowSide'] | null }) {
  return (
    <span role="cell" className={call ? undefined : 'missing-call'}>
      <code className="truncate grow">{call && shortenPaths(call.preview)}</code>
      {call && call.outcome !== 'ok' && (
        <span className="tag" data-tone={call.outcome === 'pending' ? undefined : 'danger'}>
          {t(`outcome.${call.outcome}`)}
        </span>
      )}
    </span>
  )
}
