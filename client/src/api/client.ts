import { QueryClient } from '@tanstack/react-query'
import createClient from 'openapi-fetch'
import { t, useLanguage } from '../locale/index.ts'
import type { paths } from './schema.d.ts'
import type { Api } from './types.ts'

const LANGUAGE_HEADER = 'X-Agent-Lab-Language'
const STARTUP_RETRY_DELAY_MS = 500

/** A failed API request. `remedy` describes how the user can resolve it. */
export class ApiError extends Error {
  readonly remedy: string

  constructor(message: string, remedy: string) {
    super(message)
    this.remedy = remedy
  }
}

const createUnreachableError = () => new ApiError(t('error.unreachable'), t('error.unreachableRemedy'))

async function sendRequest(request: Request): Promise<Response> {
  for (;;) {
    request.headers.set(LANGUAGE_HEADER, useLanguage.getState())
    const response = await fetch(request.clone()).catch(() => Promise.reject(createUnreachableError()))
    if (response.ok) return response
    const body: Partial<Api['ErrorBody']> = await response.json().catch(() => ({}))
    // Retry only GET requests, because a write that was interrupted by a restart may already have been applied.
    if (body.error?.code !== 'starting' || request.method !== 'GET') {
      throw body.error ? new ApiError(body.error.message, body.error.remedy) : createUnreachableError()
    }
    await new Promise((resolve) => setTimeout(resolve, STARTUP_RETRY_DELAY_MS))
  }
}

/** The typed API client. Call `configureApi` before the first request. */
export let api = createClient<paths>()

/** Configures `api` to send requests to `baseUrl`, with `token` as the bearer token if it is set. */
export function configureApi(baseUrl: URL, token?: string | null) {
  api = createClient<paths>({
    baseUrl: baseUrl.href,
    fetch: sendRequest,
    headers: { Authorization: token && `Bearer ${token}` },
  })
}

/** Returns the response body of `request`. It is always defined, because `sendRequest` throws on an error response. */
export const unwrapData = async <T>(request: Promise<{ data?: T }>) => (await request).data as T

// The server is local, so ignore the browser's offline status.
export const queryClient = new QueryClient({
  defaultOptions: { queries: { networkMode: 'always', retry: false }, mutations: { networkMode: 'always' } },
})

// The server renders messages in the language of the request, so a language change makes all cached responses invalid.
// Invalidation alone would keep displaying them until the refetch completes.
useLanguage.subscribe(() => queryClient.resetQueries())

/** Invalidates every query that reads the store. Call it after a change to runs or checks. */
export const invalidateStoreQueries = () =>
  queryClient.invalidateQueries({ predicate: (query) => query.queryKey[0] === 'store' })

/** Saves the response of `request` under the file name in its Content-Disposition header. */
export async function downloadFile(request: Promise<{ data?: Blob; response: Response }>) {
  const { data, response } = await request
  const link = document.createElement('a')
  link.href = URL.createObjectURL(data as Blob)
  link.download = /filename="(.+)"/.exec(response.headers.get('Content-Disposition') ?? '')?.[1] ?? ''
  link.click()
  URL.revokeObjectURL(link.href)
}
