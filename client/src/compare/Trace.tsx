import { useVirtualizer } from '@tanstack/react-virtual'
import { useCallback, useEffect, useMemo, useRef, useState } from 'react'
import { type Api, SIDES } from '../api/types.ts'
import { formatNumber } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { usePersistedState } from '../state.ts'
import { IconButton } from '../ui/Button.tsx'
import { Checkbox, toggleItem } from '../ui/fields.tsx'
import { SideBadge, VariantName } from '../ui/labels.tsx'
import { RowDetail } from './RowDetail.tsx'
import {
  countNestedCalls,
  findNextDifference,
  getAncestorIndexes,
  getVisibleIndexes,
  ROW_STATUSES,
  type Row,
  STATUS_GLYPHS,
} from './rows.ts'
import type { DetailSource } from './source.ts'
import { TraceMinimap } from './TraceMinimap.tsx'
import { TraceRow } from './TraceRow.tsx'

const ROW_HEIGHT = 37
const HEADER_HEIGHT = 34
const NO_INDEXES: number[] = []

/** The virtualized table of aligned tool calls in `comparison`. Row details are loaded from `source`. */
export function Trace({ comparison, source }: { comparison: Api['Comparison']; source: DetailSource }) {
  const { rows, counts } = comparison
  const [onlyDifferences, setOnlyDifferences] = usePersistedState('onlyDifferences', false)
  const [expandedIndexes, setExpandedIndexes] = usePersistedState(`opened ${source.queryKey}`, NO_INDEXES)
  const [collapsedIndexes, setCollapsedIndexes] = useState(NO_INDEXES)
  const [jumpTarget, setJumpTarget] = useState<{ rowIndex: number } | null>(null)
  const currentIndex = jumpTarget?.rowIndex ?? null
  const nestedCounts = useMemo(() => countNestedCalls(rows), [rows])
  const visibleIndexes = useMemo(
    () => getVisibleIndexes(rows, nestedCounts, collapsedIndexes, onlyDifferences),
    [rows, nestedCounts, collapsedIndexes, onlyDifferences],
  )
  const scrollRef = useRef<HTMLDivElement>(null)
  const virtualizer = useVirtualizer({
    count: visibleIndexes.length,
    getScrollElement: () => scrollRef.current,
    getItemKey: useCallback((index: number) => visibleIndexes[index] ?? index, [visibleIndexes]),
    estimateSize: () => ROW_HEIGHT,
    paddingStart: HEADER_HEIGHT,
    overscan: 10,
  })
  const virtualItems = virtualizer.getVirtualItems()

  function jumpToRow(rowIndex: number | undefined) {
    if (rowIndex === undefined) return
    const ancestorIndexes = getAncestorIndexes(rows, rowIndex)
    setCollapsedIndexes(collapsedIndexes.filter((index) => !ancestorIndexes.includes(index)))
    if (rows[rowIndex]?.status === 'same') setOnlyDifferences(false)
    setJumpTarget({ rowIndex })
  }

  // The virtualizer may mount the target row only after scrolling, so focus is deferred until the row exists.
  const focusPendingRef = useRef(false)
  // biome-ignore lint/correctness/useExhaustiveDependencies: scroll on a new jumpTarget, not on a list change.
  useEffect(() => {
    if (!jumpTarget) return
    focusPendingRef.current = true
    scrollRef.current?.closest('section')?.scrollIntoView({ block: 'nearest' })
    virtualizer.scrollToIndex(visibleIndexes.indexOf(jumpTarget.rowIndex), { align: 'center' })
  }, [jumpTarget])
  useEffect(() => {
    const button =
      focusPendingRef.current && scrollRef.current?.querySelector<HTMLElement>('[aria-current=true] .row-toggle')
    if (!button) return
    focusPendingRef.current = false
    button.focus({ preventScroll: true })
  })

  const scrollTargetRef = useRef<number>()
  function toggleDetail(rowIndex: number) {
    scrollTargetRef.current = rowIndex
    setExpandedIndexes(toggleItem(expandedIndexes, rowIndex))
  }

  const jumpToDifference = (direction: 1 | -1) => jumpToRow(findNextDifference(rows, currentIndex, direction))
  useKeyboardShortcuts({ n: () => jumpToDifference(1), p: () => jumpToDifference(-1) })
  const allSame = counts.same === rows.length

  return (
    <section className="card trace">
      <header className="flex-row wrap">
        <h3>{t('trace.title')}</h3>
        <span className="flex-row wrap grow legend">
          {ROW_STATUSES.filter((status) => counts[status]).map((status) => (
            <span key={status} data-status={status} title={t(`status.${status}.hint`)}>
              <span className="glyph" aria-hidden="true">
                {STATUS_GLYPHS[status]}
              </span>{' '}
              {t(`status.${status}`)} <b>{formatNumber(counts[status])}</b>
            </span>
          ))}
        </span>
        <span className="flex-row">
          <Checkbox checked={onlyDifferences} onChange={setOnlyDifferences}>
            {t('trace.onlyDifferences')}
          </Checkbox>
          <IconButton
            icon="up"
            label={t('trace.previous')}
            aria-keyshortcuts="p"
            disabled={allSame}
            onClick={() => jumpToDifference(-1)}
          />
          <IconButton
            icon="down"
            label={t('trace.next')}
            aria-keyshortcuts="n"
            disabled={allSame}
            onClick={() => jumpToDifference(1)}
          />
        </span>
      </header>
      {rows.length > 0 && <TraceMinimap rows={rows} currentIndex={currentIndex} onJump={jumpToRow} />}
      <div ref={scrollRef} className="trace-scroll">
        <div
          role="table"
          aria-label={t('trace.title')}
          aria-rowcount={visibleIndexes.length + 1}
          style={{ height: virtualizer.getTotalSize() }}
        >
          <div role="row" aria-rowindex={1} className="trace-row trace-header" style={{ height: HEADER_HEIGHT }}>
            <span role="columnheader">{t('trace.status')}</span>
            <span role="columnheader">{t('trace.tool')}</span>
            {SIDES.map((side) => (
              <span key={side} role="columnheader">
                <SideBadge side={side} />
                <VariantName variant={comparison[side].variant} />
              </span>
            ))}
          </div>
          {virtualItems.map(({ index, key, start }) => {
            const rowIndex = visibleIndexes[index] as number
            const row = rows[rowIndex] as Row
            return (
              <div key={key} ref={virtualizer.measureElement} data-index={index} role="rowgroup" style={{ top: start }}>
                <TraceRow
                  row={row}
                  ariaRowIndex={index + 2}
                  isCurrent={rowIndex === currentIndex}
                  isDetailOpen={expandedIndexes.includes(rowIndex)}
                  isCollapsed={collapsedIndexes.includes(rowIndex)}
                  nestedCounts={nestedCounts.get(rowIndex)}
                  onToggleDetail={() => toggleDetail(rowIndex)}
                  onToggleNested={() => setCollapsedIndexes(toggleItem(collapsedIndexes, rowIndex))}
                />
                {expandedIndexes.includes(rowIndex) && (
                  <RowDetail row={row} rowIndex={rowIndex} source={source} scrollTargetRef={scrollTargetRef} />
                )}
              </div>
            )
          })}
        </div>
      </div>
      {!visibleIndexes.length && (
        <p className="muted centered">{t(rows.length ? 'trace.noDifference' : 'trace.noCalls')}</p>
      )}
    </section>
  )
}

function useKeyboardShortcuts(handlers: Record<string, () => void>) {
  useEffect(() => {
    function handleKeyDown(event: KeyboardEvent) {
      const editableAncestor = (event.target as Element).closest(
        'input:not([type=checkbox]), textarea, select, dialog, [role=dialog], [contenteditable]',
      )
      if (!editableAncestor && !event.ctrlKey && !event.metaKey && !event.altKey) handlers[event.key.toLowerCase()]?.()
    }
    document.addEventListener('keydown', handleKeyDown)
    return () => document.removeEventListener('keydown', handleKeyDown)
  })
}
