import { runEscalated } from './isolation.mjs'
import { callMcpServer } from './mcp-servers.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { SidecarSupervisor } from './sidecar.mjs' */
/** @import { AgentSpec, Trial } from './trials.mjs' */

/**
 * Hides and replaces the tools of `agent` as `spec` says, and passes its requests to the user on to `sidecar`.
 * @param {Dsh} ctx
 * @param {SidecarSupervisor} sidecar
 * @param {AgentSpec} spec
 * @param {Dsh} agent
 */
export function registerTrialTools({ tools }, sidecar, spec, agent) {
  const trial = spec.sessionId
  const answerQuestions = async (/** @type {Dsh} */ { questions }) => {
    const answers = await sidecar.request('trial.answerQuestions', { trial, questions })
    if (answers) return { answers }
    throw Object.assign(new Error('the user cancelled ask_user_question'), {
      name: 'UserQuestionError',
      code: 'ASK_CANCELLED',
    })
  }
  const decideApproval = (/** @type {Dsh} */ { toolName, callId }) =>
    sidecar.request('trial.decideApproval', { trial, name: toolName, callId })
  agent.ctx.on('user-questions/request', answerQuestions, { prepend: true })
  agent.ctx.on('approval/request', decideApproval, { prepend: true })

  const agentTools = agent.ctx.get('tools')
  const deny = spec.hiddenTools.filter((name) => tools.get(name, agent))
  if (deny.length) agentTools.restrict({ deny })
  for (const tool of spec.recordedTools.map((name) => tools.get(name, agent)).filter(Boolean)) {
    const { name, description, parameters } = tool
    agentTools.register({
      name,
      description,
      parameters,
      output: {
        schema: { type: 'string' },
        render: (/** @type {unknown} */ _, /** @type {string} */ text) => [{ type: 'text', text }],
      },
      execute: (/** @type {unknown} */ args) => sidecar.request('trial.getRecordedToolResult', { trial, name, args }),
    })
  }
}

/**
 * Lets `sidecar` decide a call of `trial` that would act outside the sandbox.
 * This hook receives every call, including calls from code mode and to tools registered after the trial started.
 * @param {Dsh} ctx
 * @param {SidecarSupervisor} sidecar
 * @param {Trial} trial
 * @param {Dsh} exec
 * @param {() => unknown} next Executes the real tool.
 */
export async function interceptToolCall(ctx, sidecar, { spec, handle }, exec, next) {
  const { tools } = ctx
  const { name, agent, arguments: args } = exec
  const isConfined = spec.confinedTools.includes(name)
  const isEscalated = spec.repeatsApprovals && args?.sandbox_permissions && !spec.recordedTools.includes(name)
  const tool = (!isConfined || isEscalated) && tools.get(name, agent)
  if (!tool) return next()
  const outputSchema = exec.parent === undefined ? undefined : tool.output.schema
  const request = { trial: spec.sessionId, name, args, callId: exec.callId, outputSchema }
  let response
  if (isConfined) {
    // DSH would run an approved call with no sandbox at all, so the tool never sees the request.
    await sidecar.request('trial.requireEscalation', request)
    const { sandbox_permissions: _mode, justification: _justification, ...confinedArgs } = args
    // The log links a shell's exit status to its call id, and that must not outrank a recorded result.
    const confinedExec = name === 'bash' || name === 'pwsh' ? { ...exec, callId: `${exec.callId}:confined` } : exec
    const [outcome] = await Promise.allSettled([runEscalated(async () => tool.execute(confinedArgs, confinedExec))])
    const result = outcome.status === 'fulfilled' ? tools.createSuccessResult(exec, tool, outcome.value) : undefined
    const text =
      outcome.status === 'rejected'
        ? String(outcome.reason)
        : result.content.map((/** @type {Dsh} */ block) => block.text).join('\n')
    response = await sidecar.request('trial.resolveEscalatedResult', { ...request, text })
    if (!response) return outcome.status === 'rejected' ? Promise.reject(outcome.reason) : result
  } else {
    response = await sidecar.request('trial.resolveExternalToolCall', request)
    if (!response) return callMcpServer(ctx, handle.agent, spec.mcpServers, exec, next)
  }
  // Use an empty schema: the log does not store the structured value that the tool's own schema requires.
  const output = { schema: {}, render: () => [{ type: 'text', text: response.text }] }
  return tools.createSuccessResult(exec, { name, output }, response.value)
}
