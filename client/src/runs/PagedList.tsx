import { keepPreviousData, useQueries, useQuery } from '@tanstack/react-query'
import { useVirtualizer } from '@tanstack/react-virtual'
import { type ReactNode, useRef } from 'react'
import type { Api } from '../api/types.ts'
import { QueryResult, StoreProblems } from '../ui/Notice.tsx'

const PAGE_SIZE = 100
const ITEM_HEIGHT = 54

type Props<T> = {
  label: string
  queryKey: unknown[]
  fetchPage(page: {
    offset: number
    limit: number
  }): Promise<{ items: T[]; total: number; problems?: Api['FileProblem'][] }>
  emptyMessage: string
  children(item: T): ReactNode
}

/** A virtualized list of any length. It calls `fetchPage` only for visible pages and renders only visible items. */
export function PagedList<T>({ label, queryKey, fetchPage, emptyMessage, children }: Props<T>) {
  const createPageQuery = (pageIndex: number) => ({
    queryKey: [...queryKey, pageIndex],
    queryFn: () => fetchPage({ offset: pageIndex * PAGE_SIZE, limit: PAGE_SIZE }),
  })
  const firstPageQuery = useQuery({ ...createPageQuery(0), placeholderData: keepPreviousData })
  const scrollRef = useRef<HTMLDivElement>(null)
  const total = firstPageQuery.data?.total ?? 0
  const virtualizer = useVirtualizer({
    count: total,
    getScrollElement: () => scrollRef.current,
    estimateSize: () => ITEM_HEIGHT,
    overscan: 8,
  })
  const virtualItems = virtualizer.getVirtualItems()
  const pageIndexes = [...new Set(virtualItems.map(({ index }) => Math.floor(index / PAGE_SIZE)))].filter(Boolean)
  const pageQueries = useQueries({ queries: pageIndexes.map(createPageQuery) })
  const getItem = (index: number) =>
    (pageQueries[pageIndexes.indexOf(Math.floor(index / PAGE_SIZE))] ?? firstPageQuery).data?.items[index % PAGE_SIZE]
  return (
    <>
      <StoreProblems problems={firstPageQuery.data?.problems ?? []} />
      <div ref={scrollRef} className="paged-list card" aria-busy={firstPageQuery.isPlaceholderData}>
        <QueryResult query={firstPageQuery}>
          {() =>
            total ? (
              <ul aria-label={label} style={{ height: virtualizer.getTotalSize() }}>
                {virtualItems.map(({ index, start }) => {
                  const item = getItem(index)
                  return (
                    <li
                      key={index}
                      aria-setsize={total}
                      aria-posinset={index + 1}
                      style={{ top: start, height: ITEM_HEIGHT }}
                    >
                      {item && children(item)}
                    </li>
                  )
                })}
              </ul>
            ) : (
              <p className="muted centered">{emptyMessage}</p>
            )
          }
        </QueryResult>
      </div>
    </>
  )
}
