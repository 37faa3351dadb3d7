import { type KeyboardEvent, type ReactNode, useId } from 'react'

type Props<T> = {
  title: ReactNode
  actions?: ReactNode
  tabs: [T, ReactNode][]
  activeTab: T
  onSelect(tab: T): void
  children: ReactNode
}

/** A page with a header and `tabs`, styled like DSH's session page. `children` is the panel of `activeTab`. */
export function TabbedPage<T extends string>({ title, actions, tabs, activeTab, onSelect, children }: Props<T>) {
  const id = useId()

  function handleKeyDown({ key }: KeyboardEvent, index: number) {
    const targetIndex = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[key]
    const tab = targetIndex === undefined ? undefined : tabs.at(targetIndex)?.[0]
    if (!tab) return
    onSelect(tab)
    document.getElementById(id + tab)?.focus()
  }

  return (
    <>
      <header className="page-header">
        <div className="flex-row">
          <h1 className="grow truncate">{title}</h1>
          {actions}
        </div>
        <div role="tablist">
          {tabs.map(([tab, label], index) => (
            <button
              key={tab}
              id={id + tab}
              type="button"
              role="tab"
              aria-selected={tab === activeTab}
              aria-controls={id}
              tabIndex={tab === activeTab ? 0 : -1}
              onClick={() => onSelect(tab)}
              onKeyDown={(event) => handleKeyDown(event, index)}
            >
              {label}
            </button>
          ))}
        </div>
      </header>
      <div key={activeTab} id={id} role="tabpanel" aria-labelledby={id + activeTab} className="page-body">
        <div className="stack">{children}</div>
      </div>
    </>
  )
}
