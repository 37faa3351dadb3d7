import { type MouseEvent, useMemo } from 'react'
import { t } from '../locale/index.ts'
import { ROW_STATUSES, type Row } from './rows.ts'

/**
 * Returns the marker width, in rows. A short trace has gaps between markers. In a long trace, markers are widened to
 * remain visible, but only while there are few differences.
 */
function getMarkerWidth(rows: Row[]) {
  if (rows.length <= 120) return 1 - rows.length / 500
  const differenceCount = rows.filter((row) => row.status !== 'same').length
  return Math.max(1, rows.length / Math.max(400, differenceCount * 8))
}

/** An overview of the status of all `rows`. A click calls `onJump` with the index of the row at that position. */
export function TraceMinimap({
  rows,
  currentIndex,
  onJump,
}: {
  rows: Row[]
  currentIndex: number | null
  onJump(rowIndex: number): void
}) {
  const width = useMemo(() => getMarkerWidth(rows), [rows])
  const markers = useMemo(
    () =>
      ROW_STATUSES.map((status) => {
        const rectangles = rows.map((row, x) =>
          row.status === status ? `M${x} ${row.usual ? 0.6 : 0}h${width}V1H${x}z` : '',
        )
        return <path key={status} data-status={status} d={rectangles.join('')} />
      }),
    [rows, width],
  )

  function handleClick({ clientX, currentTarget }: MouseEvent) {
    const bounds = currentTarget.getBoundingClientRect()
    const rowIndex = Math.min(Math.floor(((clientX - bounds.left) / bounds.width) * rows.length), rows.length - 1)
    const markerIndex = rows.findLastIndex((row, x) => x <= rowIndex && rowIndex < x + width && row.status !== 'same')
    onJump(markerIndex < 0 ? rowIndex : markerIndex)
  }

  return (
    // biome-ignore lint/a11y/useKeyWithClickEvents: the N and P shortcuts are the keyboard equivalent.
    <div className="minimap" role="img" aria-label={t('trace.minimap')} onClick={handleClick}>
      <svg viewBox={`0 0 ${rows.length} 1`} preserveAspectRatio="none" aria-hidden="true">
        {markers}
      </svg>
      {currentIndex !== null && <i style={{ left: `${((currentIndex + 0.5) / rows.length) * 100}%` }} />}
    </div>
  )
}
