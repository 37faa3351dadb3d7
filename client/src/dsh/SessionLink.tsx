import { useContext, useState } from 'react'
import { t } from '../locale/index.ts'
import { closeDialog } from '../state.ts'
import { IconButton } from '../ui/Button.tsx'

import { DshContext } from './host.ts'

/** A button that opens the session `sessionId` in DSH. Renders nothing outside DSH. */
export function SessionLink({ sessionId }: { sessionId: string }) {
  const dsh = useContext(DshContext)
  const [unknownSessionId, setUnknownSessionId] = useState<string>()
  if (!dsh) return null
  if (unknownSessionId === sessionId)
    return (
      <span className="tag" role="status">
        {t('session.unknown')}
      </span>
    )

  async function handleOpen() {
    try {
      // The session of a trial that just ended is missing from DSH's list until the list is refreshed.
      await dsh?.sessions.refresh()

      dsh?.uiWorkspace.openSession(sessionId)
      closeDialog()
    } catch {
      setUnknownSessionId(sessionId)
    }
  }

  return <IconButton icon="open" label={t('session.open')} onClick={handleOpen} />
}
