/** @import { Dsh } from './contract.mjs' */

/**
 * Replaces `methodName` of the service `serviceName` with `wrapper` until the plugin is unloaded.
 * @param {Dsh} ctx
 * @param {string} serviceName
 * @param {string} methodName
 * @param {(original: Dsh, ...args: Dsh[]) => unknown} wrapper
 */
export function wrapServiceMethod(ctx, serviceName, methodName, wrapper) {
  ctx.inject([serviceName], (/** @type {Dsh} */ scope) =>
    scope.effect(() => {
      const service = scope[serviceName]
      const original = service[methodName]
      service[methodName] = function (/** @type {Dsh[]} */ ...args) {
        return wrapper(original.bind(this), ...args)
      }
      return () => Reflect.deleteProperty(service, methodName)
    }),
  )
}
