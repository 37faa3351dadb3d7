import { readFileSync } from 'node:fs'

/** @typedef {'en' | 'zh'} Language */

/** @param {Language} language */
const readCatalog = (language) =>
  JSON.parse(readFileSync(new URL(`./messages/${language}.json`, import.meta.url), 'utf8'))

/**
 * The message templates by language and code. The optional entry `<code>.remedy` says what the user can do.
 * @type {Record<Language, Record<string, string>>}
 */
export const catalogs = { en: readCatalog('en'), zh: readCatalog('zh') }

/**
 * Returns the template `code` in `language` with `parameters` substituted, or `''` if there is no such template.
 * @param {string} code
 * @param {Record<string, string | number>} parameters
 * @param {Language} language
 */
const renderTemplate = (code, parameters, language) =>
  (catalogs[language][code] ?? '').replace(/\{(\w+)\}/g, (_, name) => String(parameters[name]))

/** An error that users see. Its `message` and `remedy` are in English. */
export class ShimError extends Error {
  /**
   * @param {string} messageCode The key of the template in `catalogs`.
   * @param {Record<string, string | number>} parameters
   * @param {string} code The error category in an HTTP response.
   */
  constructor(messageCode, parameters = {}, code = 'error') {
    super(renderTemplate(messageCode, parameters, 'en'))
    this.messageCode = messageCode
    this.parameters = parameters
    this.code = code
    this.remedy = renderTemplate(`${messageCode}.remedy`, parameters, 'en')
  }

  /**
   * Returns the `error` object of an HTTP response in `language`. It has the same keys as the sidecar's.
   * @param {Language} language
   */
  localize(language) {
    const { code, messageCode, parameters } = this
    const message = renderTemplate(messageCode, parameters, language)
    const remedy = renderTemplate(`${messageCode}.remedy`, parameters, language)
    return { code, message, remedy, messageCode, parameters }
  }
}
