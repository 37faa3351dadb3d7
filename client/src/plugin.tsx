// The entry point of the client inside DSH.
import { QueryObserver } from '@tanstack/react-query'
import type { ComponentType } from 'react'
import { configureApi, queryClient } from './api/client.ts'
import { statusQuery } from './api/queries.ts'
import { type Dispose, type Dsh, DshContext, PANEL_ID } from './dsh/host.ts'
import { HeaderButton, MenuItem, Page, SidebarIcon, ToolCard } from './dsh/slots.tsx'
import { setLanguage, t } from './locale/index.ts'
import { openLinkedComparison } from './state.ts'
import { injectStyles } from './ui/Root.tsx'

/** The DSH services that `apply` requires. */
export const inject = ['slots', 'layout', 'uiWorkspace', 'locale', 'sessions', 'remote']

const SESSION_REFRESH_DELAY_MS = 500

/** The plugin entry point. Registers the page, session actions and tool cards with `dsh`. */
export function apply(dsh: Dsh) {
  const registerEffect = (setup: () => Dispose) => dsh.effect(() => runGuarded(setup))
  const syncLanguage = () => setLanguage(dsh.locale.getSnapshot().active)
  const handleLink = () => openLinkedComparison() && dsh.layout.selectPanel(PANEL_ID)

  registerEffect(() => {
    configureApi(new URL('agent-lab/api', document.baseURI))
    syncLanguage()
    return dsh.locale.subscribe(syncLanguage)
  })
  registerEffect(injectStyles)
  registerEffect(() => {
    addEventListener('hashchange', handleLink)
    return () => removeEventListener('hashchange', handleLink)
  })
  registerEffect(() => registerSlot(dsh, 'main', { key: PANEL_ID }, Page, handleLink))
  registerEffect(() =>
    registerSlot(dsh, 'sidebar.panellist', { id: PANEL_ID, order: 50, label: () => t('name') }, SidebarIcon),
  )
  registerEffect(() =>
    registerSlot(dsh, 'conversation.session.header.utilities', { id: PANEL_ID, order: 50 }, HeaderButton),
  )
  registerEffect(() =>
    registerSlot(dsh, 'sidebar.workspaces.session.menu.item', { id: PANEL_ID, order: 350 }, MenuItem),
  )
  registerEffect(() => registerToolCards(dsh))
  registerEffect(() => refreshSessionsOnRemoval(dsh))
}

/** Runs `setup` and logs any exception, because an exception that reaches DSH replaces its entire page. */
function runGuarded(setup: () => Dispose): Dispose {
  try {
    return setup()
  } catch (error) {
    console.error('agent-lab:', error)
    return () => {}
  }
}

function registerSlot<Props extends object>(
  dsh: Dsh,
  slotName: string,
  options: object,
  Content: ComponentType<Props>,
  onRegistered?: () => void,
) {
  function registerContent() {
    const dispose = dsh.slots.register({ name: slotName, ...options }, (props: Props) => (
      <DshContext.Provider value={dsh}>
        <Content {...props} />
      </DshContext.Provider>
    ))
    if (onRegistered) setTimeout(onRegistered)
    return dispose
  }
  return dsh.slots.inject(slotName, () => runGuarded(registerContent))
}

/** Registers a card for each tool once the sidecar reports the tool names, which are configurable. */
function registerToolCards(dsh: Dsh) {
  const cardDisposers = new Map<string, Dispose>()
  const unsubscribe = new QueryObserver(queryClient, statusQuery).subscribe(({ data }) => {
    for (const key of data?.toolNames ?? []) {
      if (!cardDisposers.has(key)) cardDisposers.set(key, registerSlot(dsh, 'tool.call.toolview', { key }, ToolCard))
    }
  })
  return () => {
    for (const dispose of [unsubscribe, ...cardDisposers.values()]) dispose()
  }
}

/**
 * Reloads DSH's session list after a removal event. When a trial releases its session, an open tab removes the session
 * from the list although it is still stored.
 */
function refreshSessionsOnRemoval(dsh: Dsh) {
  let isScheduled = false
  return dsh.remote.$on('api-session/removed', () => {
    if (isScheduled) return
    isScheduled = true
    setTimeout(() => {
      isScheduled = false
      dsh.sessions.refresh()
    }, SESSION_REFRESH_DELAY_MS)
  })
}
