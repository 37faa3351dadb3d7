import { type ReactNode, useState } from 'react'
import { Icon } from './Icon.tsx'

/** A disclosure widget. `children` are mounted, and therefore fetch their data, only while it is open. */
export function Collapsible({
  summary,
  defaultOpen = false,
  children,
}: {
  summary: ReactNode
  defaultOpen?: boolean
  children: ReactNode
}) {
  const [open, setOpen] = useState(defaultOpen)
  return (
    <details className="collapsible" open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        <Icon name="right" />
        {summary}
      </summary>
      {open && <div className="collapsible-body stack">{children}</div>}
    </details>
  )
}
