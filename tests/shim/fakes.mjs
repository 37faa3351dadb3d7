/**
 * Creates a fake of DSH's plugin context.
 * `emit` calls an event's listener and returns its result, and `dispose` runs the cleanup of every effect.
 * @param {Record<string, unknown>} services Available as properties and through `get`.
 */
export function createContext(services = {}) {
  const listeners = new Map()
  const disposers = []
  const ctx = {
    ...services,
    get: (name) => services[name],
    on: (event, listener) => listeners.set(event, listener),
    emit: (event, ...args) => listeners.get(event)(...args),
    inject: (names, callback) => names.every((name) => name in services) && callback(ctx),
    effect: (callback) => disposers.push(callback()),
    dispose: () => Promise.all(disposers.map((dispose) => dispose())),
  }
  return ctx
}

/**
 * Creates a fake `SidecarSupervisor` that records its `requests` and `notifications` as `[method, params]`.
 * @param {(method: string, params: object) => unknown} handleRequest Returns the result of a request.
 */
export function createSidecar(handleRequest = () => null) {
  const requests = []
  const notifications = []
  const connection = {
    async request(method, params) {
      requests.push([method, params])
      return handleRequest(method, params)
    },
    notify: (method, params) => notifications.push([method, params]),
  }
  const waitUntilReady = async () => ({ connection })
  return { requests, notifications, connection, request: connection.request, waitUntilReady }
}

/** Resolves to whether `promise` is still pending after the queued microtasks have run. */
export const isPending = (promise) =>
  Promise.race([promise.then(() => false), new Promise((resolve) => setImmediate(resolve, true))])
