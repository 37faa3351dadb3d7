// The components that the plugin registers in DSH's slots.
import { MenuItemButton } from '@deepseek-ai/dsh-client-ui-primitives'
import { useContext } from 'react'
import { LabPage } from '../LabPage.tsx'
import { t, useLanguage } from '../locale/index.ts'
import { recordSessions } from '../runs/importer.ts'
import { Button } from '../ui/Button.tsx'
import { Icon } from '../ui/Icon.tsx'
import { Root } from '../ui/Root.tsx'
import { ExperimentCard } from './ExperimentCard.tsx'
import { DshContext, type MenuProps, PANEL_ID, type ToolProps } from './host.ts'

/** The Agent Lab page in DSH's main panel. */
export const Page = () => (
  <Root className="page">
    <LabPage />
  </Root>
)

/** The icon of the sidebar entry. `size` is in pixels. */
export const SidebarIcon = ({ size }: { size: number }) => <Icon name="flask" size={size} />

/** The experiment card, wrapped in the providers that it requires. */
export const ToolCard = (props: ToolProps) => (
  <Root>
    <ExperimentCard {...props} />
  </Root>
)

function useRecordSession(sessionId: string) {
  const dsh = useContext(DshContext)
  useLanguage()
  return () => {
    recordSessions([sessionId])
    dsh?.layout.selectPanel(PANEL_ID)
  }
}

/** The session header button that records the session `sessionId`. */
export function HeaderButton({ sessionId }: { sessionId: string }) {
  const recordSession = useRecordSession(sessionId)
  return (
    <Root>
      <Button appearance="subtle" icon="record" title={t('record.hint')} onClick={recordSession}>
        {t('record')}
      </Button>
    </Root>
  )
}

/** The session menu item that records the session `sessionId`. */
export function MenuItem({ sessionId, useMenuOpenState }: MenuProps) {
  const recordSession = useRecordSession(sessionId)
  const [, setOpen] = useMenuOpenState()
  function handleSelect() {
    setOpen(false)
    recordSession()
  }
  return (
    <MenuItemButton icon={<Icon name="record" />} onSelect={handleSelect}>
      {t('record.hint')}
    </MenuItemButton>
  )
}
