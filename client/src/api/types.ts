import type { Readable } from 'openapi-typescript-helpers'
import type { components } from './schema.d.ts'

export type Api = Readable<components['schemas']>
export type Check = Api['UnsavedChecks']['checks'][number]
export type Side = 'a' | 'b'
export const SIDES = ['a', 'b'] as const
