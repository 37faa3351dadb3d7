import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { renderInlineCode } from '../ui/labels.tsx'
import { FaultNotice } from '../ui/Notice.tsx'
import { formatCheck } from './format.ts'

const STATUS_GLYPHS = { passed: ['✓', 'success'], failed: ['✕', 'danger'], 'could-not-run': ['?', 'warning'] }

/** The result of each check in `grade`, with the detail and remedy of those that did not pass. */
export function CheckResults({ grade }: { grade: Api['RunGrade'] }) {
  return (
    <>
      <FaultNotice fault={grade.fault} />
      <ul className="results">
        {grade.results.map(({ check, status, detail, remedy }, index) => (
          <li key={index} className="flex-row align-start">
            <span className="glyph" role="img" aria-label={t(`state.${status}`)} data-tone={STATUS_GLYPHS[status][1]}>
              {STATUS_GLYPHS[status][0]}
            </span>
            <div className="grow">
              {formatCheck(check)}
              {status !== 'passed' && (
                <p className="muted small prose">
                  {detail} {renderInlineCode(remedy)}
                </p>
              )}
            </div>
          </li>
        ))}
      </ul>
    </>
  )
}
