import { type ComponentType, createContext } from 'react'

export const PANEL_ID = 'agent-lab'

/** DSH's client context, or `null` outside DSH. */
export const DshContext = createContext<Dsh | null>(null)

export type Dispose = () => void

/** The subset of DSH's client context that the plugin uses. DSH publishes no type declarations. */
export type Dsh = {
  effect(setup: () => Dispose): void
  slots: {
    inject(name: string, register: () => Dispose): Dispose
    register<Props>(options: object, component: ComponentType<Props>): Dispose
  }
  layout: { selectPanel(key: string): void }
  /** `openSession` throws if DSH has no session with that `id`. */
  uiWorkspace: { openSession(id: string): void }
  sessions: { refresh(): Promise<void> }
  remote: { $on(event: string, listener: () => void): Dispose }
  locale: { getSnapshot(): { active: string }; subscribe(listener: () => void): Dispose }
}

export type MenuProps = { sessionId: string; useMenuOpenState(): [boolean, (open: boolean) => void] }
export type ToolProps = {
  toolName: string
  phase: 'preparing' | 'start' | 'result'
  block: { content?: { type: string; text?: string }[]; isError?: boolean }
}
