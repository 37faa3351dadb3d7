import type { Api } from '../api/types.ts'
import { t, translateName } from '../locale/index.ts'

/** The table of features that distinguish failing runs from passing runs. */
export function FailureFeatures({ separation: { features } }: { separation: Api['FailureFeatures'] }) {
  if (!features.length) return <p className="muted">{t('failureFeatures.none')}</p>
  return (
    <div className="card">
      <table className="table failure-features">
        <thead>
          <tr>
            <th scope="col">{t('failureFeatures.title')}</th>
            <th scope="col">{t('failureFeatures.passing')}</th>
            <th scope="col">{t('failureFeatures.failing')}</th>
          </tr>
        </thead>
        <tbody>
          {features.map(({ kind, name, detail, ...counts }) => (
            <tr key={`${kind} ${name} ${detail}`}>
              <th scope="row">
                {t(`failureFeatures.${kind}`)}{' '}
                <code>
                  {name} <span className="muted">{kind === 'file' ? translateName('change', detail) : detail}</span>
                </code>
              </th>
              <td>
                {counts.passing}/{counts.passingTotal}
              </td>
              <td>
                {counts.failing}/{counts.failingTotal}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  )
}
