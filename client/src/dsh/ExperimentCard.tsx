import { useContext } from 'react'
import { type Api, SIDES, type Side } from '../api/types.ts'
import { formatDuration, formatUsage } from '../locale/format.ts'
import { t, translateName } from '../locale/index.ts'
import { showComparison } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Collapsible } from '../ui/Collapsible.tsx'
import { Icon } from '../ui/Icon.tsx'
import { SideBadge, StateTag } from '../ui/labels.tsx'
import { DshContext, PANEL_ID, type ToolProps } from './host.ts'

type ChildResult = { preset: string; stopReason: string; runId: string | null; output: string; usage: Api['Stats'] }
type ExperimentResult = Partial<ChildResult> & { baseline?: ChildResult; candidate?: ChildResult }

/**
 * Parses the child runs from the tool result `text`. Returns an empty array for a preset list, an error, or a result
 * that DSH truncated.
 */
function parseChildResults(text: string): ChildResult[] {
  try {
    const result: ExperimentResult = JSON.parse(text)
    return [result.baseline, result.candidate, result].filter(
      (child): child is ChildResult => child?.usage !== undefined,
    )
  } catch {
    return []
  }
}

/** The view of an experiment tool call in a DSH conversation. */
export function ExperimentCard({ toolName, phase, block }: ToolProps) {
  const dsh = useContext(DshContext)
  const text = phase === 'result' ? (block.content ?? []).map((part) => part.text ?? '').join('') : ''
  const children = parseChildResults(text)
  const [a = null, b = null] = children.map((child) => child.runId)
  function handleOpen() {
    showComparison(a, b)
    dsh?.layout.selectPanel(PANEL_ID)
  }
  return (
    <div className="card experiment">
      <header className="flex-row">
        <Icon name="flask" />
        <h3>{t('name')}</h3>
        <code className="muted grow truncate">{toolName}</code>
        {phase !== 'result' && <StateTag state="running" />}
        {phase === 'result' && block.isError && <StateTag state="failed" />}
        {a && <Button onClick={handleOpen}>{t(b ? 'experiment.openComparison' : 'experiment.openRun')}</Button>}
      </header>
      {children.map((child, index) => (
        <ChildResultRow key={SIDES[index]} child={child} side={b ? SIDES[index] : undefined} />
      ))}
      {text && (
        <Collapsible summary={<span className="muted">{t('row.result')}</span>} defaultOpen={!children.length}>
          <p className="prose mono">{text}</p>
        </Collapsible>
      )}
    </div>
  )
}

function ChildResultRow({ child: { preset, stopReason, usage, output }, side }: { child: ChildResult; side?: Side }) {
  const summary = (
    <>
      {side && <SideBadge side={side} />}
      <strong className="truncate">{preset}</strong>
      <span className="tag" data-tone={stopReason === 'completed' ? undefined : 'warning'}>
        {translateName('end', stopReason)}
      </span>
      <span className="muted small truncate">
        {formatUsage(usage.toolCalls, usage.totalTokens)} · {formatDuration(usage.durationMs)}
      </span>
    </>
  )
  return (
    <Collapsible summary={summary}>
      <p className="prose">{output || t('diff.empty')}</p>
    </Collapsible>
  )
}
