import { getErrorMessage } from './common.mjs'
import { ShimError } from './messages.mjs'

/** Request handlers by method name. @typedef {Record<string, (params: any) => unknown>} RpcMethods */

const SERVER_ERROR_CODE = -32000

/**
 * Returns the JSON-RPC error object for `error`. Its `data` has the code and parameters of a `ShimError`.
 * @param {unknown} error
 */
const serializeError = (error) => ({
  code: SERVER_ERROR_CODE,
  message: getErrorMessage(error),
  data: error instanceof ShimError ? { messageCode: error.messageCode, parameters: error.parameters } : undefined,
})

/** A bidirectional JSON-RPC 2.0 connection with newline-delimited messages. */
export class RpcConnection {
  #output
  #methods
  #lastRequestId = 0
  /** @type {Map<number, PromiseWithResolvers<any>>} */
  #pendingRequests = new Map()
  #isOpen = true

  /**
   * @param {import('node:stream').Readable} input Carries the peer's messages.
   * @param {import('node:stream').Writable} output Carries messages to the peer.
   * @param {RpcMethods} methods Handlers for the peer's requests.
   */
  constructor(input, output, methods) {
    this.#output = output
    this.#methods = methods
    // Split manually: `node:readline` also splits at U+2028, which JSON leaves unescaped.
    let partialLine = ''
    input.setEncoding('utf8').on('data', (/** @type {string} */ chunk) => {
      const lines = chunk.split('\n')
      lines[0] = partialLine + lines[0]
      partialLine = lines.pop() ?? ''
      for (const line of lines) this.#handleMessage(line).catch(() => {})
    })
    input.on('error', () => {})
    output.on('error', () => {})
    /** Resolves when `input` closes. @type {Promise<void>} */
    this.closed = new Promise((resolve) => {
      input.once('close', () => {
        this.#isOpen = false
        for (const { reject } of this.#pendingRequests.values()) reject(new ShimError('shim.sidecar-disconnected'))
        resolve()
      })
    })
  }

  /**
   * Calls `method` with `params` and returns its result. Rejects on an error response or if the connection closes.
   * @param {string} method
   * @param {object} params
   */
  async request(method, params) {
    if (!this.#isOpen) throw new ShimError('shim.sidecar-disconnected')
    const id = ++this.#lastRequestId
    const response = Promise.withResolvers()
    this.#pendingRequests.set(id, response)
    this.#sendMessage({ id, method, params })
    return response.promise.finally(() => this.#pendingRequests.delete(id))
  }

  /**
   * Sends `method` and `params` as a notification, which has no response.
   * @param {string} method
   * @param {object} params
   */
  notify(method, params) {
    this.#sendMessage({ method, params })
  }

  /** Ends `output`, so that the peer reads end-of-file. */
  end() {
    this.#output.end()
  }

  /** @param {object} message */
  #sendMessage(message) {
    if (this.#output.writable) this.#output.write(`${JSON.stringify({ jsonrpc: '2.0', ...message })}\n`)
  }

  /** @param {string} line */
  async #handleMessage(line) {
    const { id, method, params, result, error } = JSON.parse(line)
    if (method === undefined) {
      const response = this.#pendingRequests.get(id)
      return error ? response?.reject(new Error(error.message)) : response?.resolve(result)
    }
    try {
      if (!Object.hasOwn(this.#methods, method)) throw new ShimError('shim.unknown-method', { method })
      this.#sendMessage({ id, result: (await this.#methods[method](params)) ?? null })
    } catch (handlerError) {
      this.#sendMessage({ id, error: serializeError(handlerError) })
    }
  }
}
