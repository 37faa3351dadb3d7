import { request } from 'node:http'
import { pipeline } from 'node:stream'
import { getErrorMessage } from './common.mjs'
import { contract } from './contract.mjs'
import { ShimError } from './messages.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { IncomingMessage, ServerResponse } from 'node:http' */

const LANGUAGE_HEADER = 'x-agent-lab-language'
const FORWARDED_HEADERS = ['accept', 'content-type', 'content-length', 'transfer-encoding', LANGUAGE_HEADER]

/**
 * Responds with `error` as JSON in the language of the request, or destroys `res` if its headers were already sent.
 * @param {ServerResponse} res
 * @param {number} status
 * @param {ShimError} error
 */
function sendError(res, status, error) {
  if (res.headersSent) return res.destroy()
  res.writeHead(status, { 'content-type': 'application/json' })
  const language = res.req.headers[LANGUAGE_HEADER] === 'zh' ? 'zh' : 'en'
  return res.end(JSON.stringify({ error: error.localize(language) }))
}

/**
 * Registers a reverse proxy from DSH's web server to `sidecar`, and returns the function that unregisters it.
 * @param {Dsh} ctx
 * @param {import('./sidecar.mjs').SidecarSupervisor} sidecar
 */
export function registerProxyRoute(ctx, sidecar) {
  /** @param {IncomingMessage} req @param {ServerResponse} res */
  async function handleRequest(req, res) {
    // Plugin routes have no authentication of their own, and a sandboxed agent can reach them.
    const status = ctx.connection.requestRejection(req)
    if (status) return sendError(res, status, new ShimError('shim.request-rejected', { status }, 'forbidden'))
    try {
      const { port } = await sidecar.waitUntilReady()
      // If the client disconnected during the wait, `close` has already fired and nothing would end the request.
      if (res.destroyed) return
      const headers = Object.fromEntries(
        Object.entries(req.headers).filter(([name]) => FORWARDED_HEADERS.includes(name)),
      )
      headers.authorization = `Bearer ${sidecar.token}`
      const upstream = request({ host: '127.0.0.1', port, path: req.url, method: req.method, headers }, (response) => {
        res.writeHead(response.statusCode ?? 502, response.headers)
        pipeline(response, res, () => {})
      })
      upstream.on('error', () => sendError(res, 503, new ShimError('shim.sidecar-restarting', {}, 'starting')))
      res.once('close', () => upstream.destroy())
      req.pipe(upstream)
    } catch (error) {
      const reason = getErrorMessage(error)
      sendError(res, 503, error instanceof ShimError ? error : new ShimError('shim.unexpected-error', { reason }))
    }
  }
  return ctx.webServer.register({ kind: 'prefix', path: contract.route, handler: handleRequest })
}
