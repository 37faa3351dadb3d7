// DSH unmounts the page on navigation, so selections and form input are stored here until the browser tab closes.
import { create } from 'zustand'
import { createJSONStorage, persist } from 'zustand/middleware'
import type { Side } from './api/types.ts'

export type Tab = 'compare' | 'matrix' | 'jobs'

/** The baseline run of a replay and, optionally, the ID of the call from which the model runs live. */
export type ReplayTarget = { run: string; fromCall?: string }

/** The tasks and variants whose matrix cells a job fills. */
export type FillTarget = { tasks: { key: string; title: string; run?: string }[]; variants: string[] }
export type CellTarget = { taskKey: string; variant: string; title: string }
type DialogState =
  | { kind: 'pick'; side: Side }
  | { kind: 'import'; side?: Side }
  | { kind: 'delete'; run: string; title: string }
  | { kind: 'move'; run: string; taskKey: string; title: string }
  | { kind: 'replay'; target: ReplayTarget }
  | { kind: 'fill'; target: FillTarget }
  | { kind: 'cell'; cell: CellTarget }
  | { kind: 'checks'; taskKey: string; run: string; title: string }

/** The released sessionStorage key under which `usePersistedState` stores its values. */
const COMPONENT_STATE_KEY = 'kept'

type LabState = {
  tab: Tab
  a: string | null
  b: string | null
  dialog: DialogState | null
  /** The ID of the job that this browser tab last started. Its progress is displayed on every tab of the page. */
  watched: string | null
  [COMPONENT_STATE_KEY]: Record<string, unknown>
}

/** Selects from the page state. The state is persisted in sessionStorage, so its keys are a released format. */
export const useLabStore = create<LabState>()(
  persist(
    (): LabState => ({ tab: 'compare', a: null, b: null, dialog: null, watched: null, [COMPONENT_STATE_KEY]: {} }),
    {
      name: 'agent-lab',
      storage: createJSONStorage(() => sessionStorage),
    },
  ),
)

/** Opens `dialog`, replacing any open dialog. */
export const openDialog = (dialog: DialogState) => useLabStore.setState({ dialog })

/** Closes the open dialog. */
export const closeDialog = () => useLabStore.setState({ dialog: null })

/** Opens the Compare tab with run ID `a` as the baseline and run ID `b` as the candidate. */
export const showComparison = (a: string | null, b: string | null) =>
  useLabStore.setState({ tab: 'compare', a, b, dialog: null })

/**
 * Selects imported or picked runs for comparison. With `side`, the first run replaces that side. Otherwise two runs
 * become A and B, and a single run completes a comparison that has no B or starts a new one.
 */
export function selectRuns([firstRunId, secondRunId]: string[], side?: Side) {
  const { a, b } = useLabStore.getState()
  if (!firstRunId) return
  if (side) showComparison(side === 'a' ? firstRunId : a, side === 'b' ? firstRunId : b)
  else if (secondRunId) showComparison(firstRunId, secondRunId)
  else if (a && !b && a !== firstRunId) showComparison(a, firstRunId)
  else showComparison(firstRunId, null)
}

/**
 * Like `useState`, but stores the value under `key` so that it survives unmounting. Setting `undefined` restores
 * `initialValue`.
 */
export function usePersistedState<T>(key: string, initialValue: T): [T, (value: T | undefined) => void] {
  const value = useLabStore((state) => state[COMPONENT_STATE_KEY][key]) as T | undefined
  const setValue = (nextValue: T | undefined) =>
    useLabStore.setState((state) => ({ [COMPONENT_STATE_KEY]: { ...state[COMPONENT_STATE_KEY], [key]: nextValue } }))
  return [value ?? initialValue, setValue]
}

/** Opens the comparison in the URL fragment `#agent-lab=A,B`. Returns whether the URL had such a fragment. */
export function openLinkedComparison() {
  const [, a, b] = /^#agent-lab=([\w.-]+)(?:,([\w.-]+))?$/.exec(location.hash) ?? []
  if (!a) return false
  showComparison(a, b ?? null)
  history.replaceState(history.state, '', location.pathname + location.search)
  return true
}
