import { keepPreviousData, useQuery } from '@tanstack/react-query'
import { Fragment, type MutableRefObject, useEffect, useRef, useState } from 'react'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Button } from '../ui/Button.tsx'
import { Diff } from '../ui/Diff.tsx'
import { Checkbox } from '../ui/fields.tsx'
import { QueryResult } from '../ui/Notice.tsx'
import type { Row } from './rows.ts'
import type { DetailSource } from './source.ts'

const MEASUREMENT_DELAY_MS = 50

type Props = {
  row: Row
  rowIndex: number
  source: DetailSource
  /** The index of the row that the user just expanded. A row that only remounts during scrolling must not scroll. */
  scrollTargetRef: MutableRefObject<number | undefined>
}

/** The argument and result diffs of an expanded trace `row`, loaded from `source` by `rowIndex`. */
export function RowDetail({ row, rowIndex, source, scrollTargetRef }: Props) {
  const [raw, setRaw] = useState(false)
  const query = useQuery({
    queryKey: [...source.queryKey, 'row', row.a?.index, row.b?.index, raw],
    queryFn: () => source.fetchRow(rowIndex, raw),
    placeholderData: keepPreviousData,
    staleTime: Infinity,
  })
  const elementRef = useRef<HTMLDivElement>(null)
  useEffect(() => {
    if (query.isPending || scrollTargetRef.current !== rowIndex) return
    scrollTargetRef.current = undefined
    setTimeout(() => elementRef.current?.parentElement?.scrollIntoView({ block: 'nearest' }), MEASUREMENT_DELAY_MS)
  })
  const callId = query.data?.a?.callId
  const { onReplayFrom } = source
  return (
    <div ref={elementRef} role="row" className="row-detail">
      <div role="cell" aria-colspan={4} className="stack">
        <div className="flex-row">
          <span className="muted grow">
            {t(row.usual ? 'trace.baselineVariationHint' : `status.${row.status}.hint`)} {t('diff.legend')}
          </span>
          {source.hasRaw && (
            <Checkbox checked={raw} onChange={setRaw} title={t('row.rawHint')}>
              {t('row.raw')}
            </Checkbox>
          )}
          {onReplayFrom && callId && (
            <Button icon="play" onClick={() => onReplayFrom(callId)}>
              {t('row.replayFrom')}
            </Button>
          )}
        </div>
        <QueryResult query={query}>
          {(detail) =>
            detail ? <RowDiffs detail={detail} changedKeys={row.changedKeys ?? []} /> : <p>{t('report.omitted')}</p>
          }
        </QueryResult>
      </div>
    </div>
  )
}

function RowDiffs({ detail, changedKeys }: { detail: Api['RowDetail']; changedKeys: string[] }) {
  return (
    <dl className="row-diffs">
      {detail.arguments.map(({ key, diff }) => (
        <Fragment key={key}>
          <dt>
            <code>{key || t('row.arguments')}</code>
            {changedKeys.includes(key) && (
              <span className="tag" data-tone="warning">
                {t('row.changed')}
              </span>
            )}
          </dt>
          <dd>
            <Diff diff={diff} />
          </dd>
        </Fragment>
      ))}
      <dt>
        <strong>{t('row.result')}</strong>
      </dt>
      <dd>
        <Diff diff={detail.result} />
      </dd>
    </dl>
  )
}
