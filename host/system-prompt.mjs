import { wrapServiceMethod } from './service-methods.mjs'

/** @import { Dsh } from './contract.mjs' */

/**
 * Appends text to the system prompts of individual sessions.
 * This wraps the service because DSH drops every registered section if a preset, such as `minimal`, declares its
 * persona to be the complete prompt.
 * @param {Dsh} ctx
 * @param {(sessionId: string) => string | null | undefined} getText Returns the text to append for a session.
 */
export function extendSystemPrompt(ctx, getText) {
  wrapServiceMethod(ctx, 'systemPrompt', 'assemble', async (assemble, context) => {
    const assembly = await assemble(context)
    const text = getText(context?.agent?.id)
    if (!text) return assembly
    return { ...assembly, sections: [...assembly.sections, { name: 'agent-lab', text, interpolate: false }] }
  })
}
