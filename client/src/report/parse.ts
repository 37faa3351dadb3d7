import type { Api } from '../api/types.ts'
import type { Language } from '../locale/index.ts'

/** Parses a report's `json`, and replaces each `{[messageKey]: {en, zh}}` at any depth with its text in `language`. */
export const parseReport = (json: string, messageKey: string, language: Language): Api['HtmlReport'] =>
  JSON.parse(json, (_, value) => value?.[messageKey]?.[language] ?? value)
