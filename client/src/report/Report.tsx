import { type ReactNode, useEffect, useMemo, useState } from 'react'
import { type Api, SIDES } from '../api/types.ts'
import { ComparisonView } from '../compare/ComparisonView.tsx'
import { GradeSummary, RunCard, RunHeading } from '../compare/RunCard.tsx'
import type { DetailSource } from '../compare/source.ts'
import { t, useLanguage } from '../locale/index.ts'
import { HeatMap } from '../matrix/HeatMap.tsx'
import { PassRatePlot } from '../matrix/PassRatePlot.tsx'
import { Button } from '../ui/Button.tsx'
import { Notice } from '../ui/Notice.tsx'
import { TabbedPage } from '../ui/Tabs.tsx'
import { parseReport } from './parse.ts'
import { SuiteVerdict } from './SuiteVerdict.tsx'

/** The read-only page for the report in the script `element`. `actions` adds controls to the header. */
export function EmbeddedReport({ element, actions }: { element: HTMLElement; actions: ReactNode }) {
  const language = useLanguage()
  const report = useMemo(
    () => parseReport(element.textContent ?? '', element.dataset.messageKey ?? '', language),
    [element, language],
  )
  useEffect(() => {
    document.title = report.title
  }, [report])
  return <Report report={report} actions={actions} />
}

function Report({ report, actions }: { report: Api['HtmlReport']; actions: ReactNode }) {
  const { suite, comparisons, comparisonsLeftOut } = report
  const [tab, setTab] = useState(suite ? 'verdict' : 'compare')
  const [comparisonIndex, setComparisonIndex] = useState(0)
  const embedded = comparisons[comparisonIndex]
  const tabs: [string, string][] = suite
    ? [
        ['verdict', t('tab.verdict')],
        ['matrix', t('tab.matrix')],
      ]
    : []
  if (embedded) tabs.push(['compare', t('tab.compare')])
  function renderComparisonButton({ task, variant }: Api['TaskVerdict']) {
    const pairIndex = suite?.pairs.findIndex((pair) => pair.task === task && pair.variant === variant) ?? -1
    const handleClick = () => {
      setComparisonIndex(pairIndex)
      setTab('compare')
    }
    return pairIndex >= 0 && <Button onClick={handleClick}>{t('verdict.showComparison')}</Button>
  }
  return (
    <TabbedPage
      title={
        <>
          {t('name')} <span className="muted">· {report.title}</span>
        </>
      }
      actions={actions}
      tabs={tabs}
      activeTab={tab}
      onSelect={setTab}
    >
      {tab === 'verdict' && suite && <SuiteVerdict suite={suite} renderComparisonButton={renderComparisonButton} />}
      {tab === 'matrix' && suite && (
        <>
          <HeatMap matrix={suite.matrix} />
          <p className="muted small">{t('report.totalsHint')}</p>
          <PassRatePlot variants={suite.matrix.variants} />
        </>
      )}
      {tab === 'compare' && embedded && (
        <>
          {suite && (
            <select
              aria-label={t('report.comparison')}
              value={comparisonIndex}
              onChange={({ target }) => setComparisonIndex(Number(target.value))}
            >
              {suite.pairs.map(({ task, variant }, pairIndex) => (
                <option key={pairIndex} value={pairIndex}>
                  {task} · {variant}
                </option>
              ))}
            </select>
          )}
          {comparisonsLeftOut > 0 && <Notice>{t('report.comparisonsOmitted', { n: comparisonsLeftOut })}</Notice>}
          <EmbeddedComparison key={comparisonIndex} embedded={embedded} />
        </>
      )}
    </TabbedPage>
  )
}

function EmbeddedComparison({
  embedded: { comparison, details, files, judgements, rowsLeftOut },
}: {
  embedded: Api['EmbeddedComparison']
}) {
  const language = useLanguage()
  const source: DetailSource = {
    queryKey: [comparison.a.id, comparison.b.id, language],
    hasRaw: false,
    fetchRow: async (rowIndex) => details[rowIndex] ?? null,
    fetchFile: async (path) => Object.values(files).find((file) => file.path === path) ?? null,
  }
  return (
    <>
      <div className="two-columns">
        {SIDES.map((side) => {
          const grade = judgements[comparison[side].id]
          return (
            <RunCard key={side} side={side}>
              <div className="picker flex-row">
                <RunHeading run={comparison[side]} />
              </div>
              {grade && <GradeSummary grade={grade} />}
            </RunCard>
          )
        })}
      </div>
      {rowsLeftOut > 0 && <Notice tone="warning">{t('report.rowsOmitted', { n: rowsLeftOut })}</Notice>}
      <ComparisonView comparison={comparison} source={source} />
    </>
  )
}
