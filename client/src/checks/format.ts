import type { Check } from '../api/types.ts'
import { t, translateName } from '../locale/index.ts'

/** Formats a check as one line. It uses only the check's fields, so a new check type needs no change here. */
export function formatCheck({ type, ...fields }: Check) {
  const values = Object.entries(fields).flatMap(([name, value], index) => {
    const text = [value].flat().join(', ') || t('checks.emptyValue')
    if (value === true) return translateName('field', name)
    if (value === false || value === null) return []
    if (name === 'text') return `“${text}”`
    return index ? `${translateName('field', name)} ${text}` : text
  })
  return values.length
    ? t('checks.summary', { type: translateName('check', type), values: values.join(' · ') })
    : translateName('check', type)
}
