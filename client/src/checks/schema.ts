// The editor has no hard-coded check types. It reads them from the server's OpenAPI document.
import { queryOptions } from '@tanstack/react-query'
import { api, unwrapData } from '../api/client.ts'
import type { Check } from '../api/types.ts'

export type JsonSchema = {
  type?: string
  description?: string
  default?: unknown
  minimum?: number
  maximum?: number
  required?: string[]
  anyOf?: JsonSchema[]
  items?: JsonSchema
  properties?: Record<string, JsonSchema>
  discriminator?: { mapping: Record<string, string> }
}
export type CheckTypes = Record<string, JsonSchema | undefined>

/** A check that is being edited and may be incomplete. */
export type CheckDraft = { type: string; [field: string]: unknown }

/** Query options for the JSON schema of each check type. */
export const checkTypesQuery = queryOptions({
  queryKey: ['check-types'],
  async queryFn(): Promise<CheckTypes> {
    const document = (await unwrapData(api.GET('/openapi.json'))) as { components: { schemas: CheckTypes } }
    const { schemas } = document.components
    const references = schemas.UnsavedChecks?.properties?.checks?.items?.discriminator?.mapping ?? {}
    return Object.fromEntries(
      Object.entries(references).map(([type, path]) => [type, schemas[path.replace(/.*\//, '')]]),
    )
  },
})

/** Returns the editable fields of `schema`. A union field takes the constraints of its first member. */
export const getCheckFields = (schema?: JsonSchema) =>
  Object.entries(schema?.properties ?? {})
    .filter(([name]) => name !== 'type')
    .map(([name, field]) => ({
      ...field.anyOf?.[0],
      ...field,
      name,
      required: schema?.required?.includes(name) ?? false,
    }))

export type CheckField = ReturnType<typeof getCheckFields>[number]

/**
 * Returns an empty draft of the check `type`. A new token limit includes cached tokens, because the count would
 * otherwise depend on the cache state.
 */
export const createCheckDraft = (type: string): CheckDraft =>
  type === 'max-total-tokens' ? { type, includeCache: true } : { type }

/** Returns `draft` in the API format as a one-element array, or an empty array while a required field is empty. */
export function convertDraftToChecks(draft: CheckDraft, types: CheckTypes): Check[] {
  const check: CheckDraft = { type: draft.type }
  for (const { name, type, required } of getCheckFields(types[draft.type])) {
    const value =
      type === 'array' ? ((draft[name] ?? []) as string[]).map((line) => line.trim()).filter(Boolean) : draft[name]
    if (String(value ?? '') || (required && type === 'array')) check[name] = value
    else if (required) return []
  }
  return [check as Check]
}
