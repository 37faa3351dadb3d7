import type { Api } from '../api/types.ts'
import type { ReplayTarget } from '../state.ts'

/** The released key of the start directory in a draft, which is persisted in sessionStorage. */
export const DIRECTORY_KEY = 'folder'

export type ReplayMode = 'live' | 'recorded-model' | 'from-step' | 'from-call'

/** The values of the replay form. They are persisted in sessionStorage, so the keys are a released format. */
export type ReplayDraft = {
  prompts: string[]
  /** Route keys in the format `provider/model@effort`. */
  routes: string[]
  preset: string
  mode: ReplayMode
  repeats?: number
  fromStep?: number
  [DIRECTORY_KEY]?: string
  systemPrompt: string
  recordedTools: string[]
  /** Tool name patterns, separated by commas or spaces. */
  liveTools?: string
  timeoutMinutes?: number
  budget: Api['Budget']
}

/** Returns `provider/model@effort`, with `default` for an unset `effort`. */
export const formatRouteKey = (provider: string, model: string, effort?: string | null) =>
  `${provider}/${model}@${effort ?? 'default'}`

/** Returns the effort IDs of a model, preceded by `default` if the model declares no default effort. */
export const getEffortOptions = ({ reasoning: { efforts, defaultEffort } }: Api['Model']) => [
  ...(defaultEffort ? [] : ['default']),
  ...efforts.map((effort) => effort.id),
]

/** Returns the presets in `catalog` that are not broken. */
export const getUsablePresets = (catalog: Api['Catalog']) => catalog.presets.filter((preset) => !preset.broken)

/** Returns whether the run's preset is missing from `catalog` or broken. */
export const isPresetUnavailable = ({ fingerprint }: Api['Run'], catalog: Api['Catalog']) =>
  !getUsablePresets(catalog).some((preset) => preset.id === (fingerprint.preset ?? 'standard'))

const getPromptTexts = (run: Api['Run']) =>
  run.prompts.length ? run.prompts.map((prompt) => prompt.text) : [run.prompt]

function findAvailableRoute(catalog: Api['Catalog'], provider = '', modelId = '', effort?: string | null) {
  const model = catalog.groups
    .find((group) => group.id === provider)
    ?.models.find((candidate) => candidate.id === modelId)
  return (
    model &&
    formatRouteKey(
      provider,
      modelId,
      effort && getEffortOptions(model).includes(effort) ? effort : model.reasoning.defaultEffort,
    )
  )
}

/** Returns a draft with the configuration of `run`, using DSH's default for any value that is not in `catalog`. */
export function createReplayDraft(run: Api['Run'], catalog: Api['Catalog'], target: ReplayTarget): ReplayDraft {
  const { provider, model, effort, preset } = run.fingerprint
  const defaultRoute = catalog.default
  const route =
    findAvailableRoute(catalog, provider, model, effort) ??
    findAvailableRoute(catalog, defaultRoute.provider, defaultRoute.model, defaultRoute.reasoningEffort)
  return {
    prompts: getPromptTexts(run),
    routes: route ? [route] : [],
    preset: isPresetUnavailable(run, catalog) ? catalog.defaultPreset : (preset ?? 'standard'),
    mode: target.fromCall ? 'from-call' : 'live',
    repeats: 1,
    fromStep: 1,
    systemPrompt: run.replay?.systemPrompt ?? '',
    recordedTools: [],
    budget: {},
  }
}

/** Converts `draft` to the API request that replays `run`. `target` supplies the call ID for the `from-call` mode. */
export function buildReplayRequest(draft: ReplayDraft, run: Api['Run'], target: ReplayTarget): Api['ReplayRequest'] {
  const { provider, model, effort } = run.fingerprint
  const routes = draft.mode === 'recorded-model' ? [formatRouteKey(provider, model, effort)] : draft.routes
  const hasEditedPrompts = getPromptTexts(run).some((text, index) => text !== draft.prompts[index])
  return {
    runs: [run.id],
    variants: routes.map((route) => `${route}#${draft.preset}`),
    repeats: draft.repeats,
    prompts: hasEditedPrompts ? draft.prompts : undefined,
    systemPrompt: draft.systemPrompt.trim() ? draft.systemPrompt : undefined,
    workspace: draft[DIRECTORY_KEY] || undefined,
    recordedModel: draft.mode === 'recorded-model',
    fromStep: draft.mode === 'from-step' ? (draft.fromStep ?? 1) : undefined,
    fromCall: draft.mode === 'from-call' ? target.fromCall : undefined,
    recordedTools: draft.recordedTools,
    liveTools: draft.liveTools?.match(/[^\s,]+/g) ?? undefined,
    timeoutMinutes: draft.timeoutMinutes,
    budget: draft.budget,
  }
}
