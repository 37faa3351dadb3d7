import { type ReactNode, useState } from 'react'
import { t } from '../locale/index.ts'
import { Button } from './Button.tsx'

/** Renders the first `batchSize` of `items`, and a button that appends the next batch. */
export function IncrementalList<T>({
  items,
  batchSize,
  children,
}: {
  items: T[]
  batchSize: number
  children: (item: T, index: number) => ReactNode
}) {
  const [visibleCount, setVisibleCount] = useState(batchSize)
  return (
    <>
      {items.slice(0, visibleCount).map(children)}
      {items.length > visibleCount && (
        <Button appearance="subtle" onClick={() => setVisibleCount(visibleCount + batchSize)}>
          {t('showMore', { n: items.length - visibleCount })}
        </Button>
      )}
    </>
  )
}

/** Previous and Next buttons that call `onChange` with the new offset. Renders nothing for a single page. */
export function Pagination({
  offset,
  pageSize,
  total,
  onChange,
}: {
  offset: number
  pageSize: number
  total: number
  onChange(offset: number): void
}) {
  if (!offset && total <= pageSize) return null
  return (
    <div className="flex-row justify-end">
      <span className="muted">
        {t('pagination', { from: offset + 1, to: Math.min(offset + pageSize, total), total })}
      </span>
      <Button disabled={!offset} onClick={() => onChange(offset - pageSize)}>
        {t('previous')}
      </Button>
      <Button disabled={offset + pageSize >= total} onClick={() => onChange(offset + pageSize)}>
        {t('next')}
      </Button>
    </div>
  )
}
