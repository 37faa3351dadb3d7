export { wrapServiceMethod } from './service-methods.mjs'
