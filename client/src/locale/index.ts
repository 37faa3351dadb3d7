import { create } from 'zustand'
import en from './en.json' with { type: 'json' }
import zh from './zh.json' with { type: 'json' }

export type Language = 'en' | 'zh'
type MessageKey = keyof typeof en
const CATALOGS: Record<Language, Record<MessageKey, string>> = { en, zh }

/** Returns the active language. */
export const useLanguage = create<Language>(() => 'en')

/** Activates Chinese if the BCP 47 `languageTag` starts with `zh`, otherwise English. */
export const setLanguage = (languageTag: string) =>
  useLanguage.setState(languageTag.startsWith('zh') ? 'zh' : 'en', true)

const interpolateParams = (template: string, params: Record<string, string | number>) =>
  template.replace(/\{(\w+)\}/g, (_, name) => params[name]?.toLocaleString(useLanguage.getState()) ?? '')

/**
 * Translates `key` and interpolates `params`. In a message of the form `singular|plural`, `params.n` selects the form.
 */
export function t(key: MessageKey, params: Record<string, string | number> = {}) {
  const [singular = '', plural = singular] = CATALOGS[useLanguage.getState()][key].split('|')
  return interpolateParams(params.n === 1 ? singular : plural, params)
}

/**
 * Translates `name` from an open set, such as check types or DSH's end reasons. Returns `name` unchanged if `group` has
 * no entry for it.
 */
export const translateName = (group: 'change' | 'check' | 'field' | 'end', name: string) =>
  `${group}.${name}` in en ? t(`${group}.${name}` as MessageKey) : name
