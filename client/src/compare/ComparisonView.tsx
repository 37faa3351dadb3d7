import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Collapsible } from '../ui/Collapsible.tsx'
import { Diff } from '../ui/Diff.tsx'
import { WarningNotes } from '../ui/Notice.tsx'
import { ComparisonMetrics } from './ComparisonMetrics.tsx'
import { ConfigurationDiff, PromptDiff } from './ConfigurationDiff.tsx'
import { FileDifferences } from './FileDifferences.tsx'
import type { DetailSource } from './source.ts'
import { Trace } from './Trace.tsx'

/** All sections of `comparison`. Row and file details are loaded from `source`. */
export function ComparisonView({ comparison, source }: { comparison: Api['Comparison']; source: DetailSource }) {
  const { finalText } = comparison
  return (
    <>
      <WarningNotes notes={comparison.notes} />
      <ComparisonMetrics comparison={comparison} />
      <section className="card">
        <ConfigurationDiff comparison={comparison} />
        <PromptDiff comparison={comparison} />
      </section>
      <Trace comparison={comparison} source={source} />
      <FileDifferences files={comparison.files} source={source} />
      <section className="card">
        <Collapsible
          defaultOpen
          summary={
            <>
              <h3>{t('reply.title')}</h3>
              <span className="muted">{t(finalText.same ? 'same' : 'diff.legend')}</span>
            </>
          }
        >
          <Diff diff={finalText} />
        </Collapsible>
      </section>
    </>
  )
}
