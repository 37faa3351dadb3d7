// A test-only plugin. It evaluates JavaScript inside the real DSH, so that tests can simulate a user or another plugin.
export const inject = ['webServer', 'connection', 'agents', 'sessions', 'tools']

/**
 * Registers the `/driver` route on `ctx`. A request's `code` runs as the body of an async function with the parameters
 * `ctx`, `state` (shared between requests) and the request's `args`.
 */
export function apply(ctx) {
  const state = {}
  async function handleRequest(req, res) {
    if (ctx.connection.requestRejection(req)) return res.writeHead(401).end()
    const { code, args } = JSON.parse(Buffer.concat(await req.toArray()))
    try {
      const runScript = new (async () => {}).constructor('ctx', 'state', 'args', code)
      res.end(JSON.stringify({ value: (await runScript(ctx, state, args)) ?? null }))
    } catch (error) {
      res.end(JSON.stringify({ error: String(error.stack) }))
    }
  }
  ctx.effect(() => ctx.webServer.register({ kind: 'prefix', path: '/driver', handler: handleRequest }))
}
