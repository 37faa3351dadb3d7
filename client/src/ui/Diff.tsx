import { useState } from 'react'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { IncrementalList } from './Pagination.tsx'

const SIGNS = { same: '', removed: '−', added: '+' }
const LINE_BATCH_SIZE = 400

/** A unified view of `diff`, with long unchanged sections collapsed. */
export function Diff({ diff }: { diff: Api['TextDiff'] }) {
  if (!diff.sections.length) return <p className="muted">{t('diff.empty')}</p>
  return (
    <div className="diff">
      <IncrementalList items={diff.sections} batchSize={60}>
        {(section, index) => <DiffSection key={index} section={section} collapsed={section.folded && !diff.same} />}
      </IncrementalList>
    </div>
  )
}

function DiffSection({ section, collapsed }: { section: Api['DiffSection']; collapsed: boolean }) {
  const [expanded, setExpanded] = useState(false)
  const omittedCount = section.count - section.lines.length
  if (collapsed && !expanded) {
    return (
      <button type="button" className="diff-gap" onClick={() => setExpanded(true)}>
        {t('diff.unchanged', { n: section.count })}
      </button>
    )
  }
  return (
    <>
      <IncrementalList items={section.lines} batchSize={LINE_BATCH_SIZE}>
        {(line, index) => <DiffLine key={index} line={line} />}
      </IncrementalList>
      {omittedCount > 0 && <div className="diff-gap">{t('diff.omitted', { n: omittedCount })}</div>}
    </>
  )
}

function DiffLine({ line }: { line: Api['DiffLine'] }) {
  const ChangeElement = line.kind === 'removed' ? 'del' : 'ins'
  return (
    <div className="diff-line" data-kind={line.kind}>
      <span>{line.a}</span>
      <span>{line.b}</span>
      <span>{SIGNS[line.kind]}</span>
      <code>
        {line.parts.map((part, index) => (index % 2 ? <ChangeElement key={index}>{part}</ChangeElement> : part))}
      </code>
    </div>
  )
}
