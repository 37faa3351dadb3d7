import { type ReactNode, useId, useLayoutEffect, useRef } from 'react'
import { t } from '../locale/index.ts'
import { closeDialog } from '../state.ts'
import { IconButton } from './Button.tsx'

type Props = { title: string; subtitle?: string; size?: 'small' | 'wide'; children: ReactNode }

/** A modal dialog that restores the previous focus when it unmounts. */
export function Dialog({ title, subtitle, size, children }: Props) {
  const dialogRef = useRef<HTMLDialogElement>(null)
  const titleId = useId()
  useLayoutEffect(() => {
    const previousFocus = document.activeElement as HTMLElement | null
    dialogRef.current?.showModal()
    dialogRef.current?.querySelector<HTMLElement>('input[type=search]')?.focus()
    // Deferred, because elements behind a modal dialog are inert until it is removed from the DOM.
    return () => queueMicrotask(() => previousFocus?.focus())
  }, [])
  return (
    <dialog ref={dialogRef} className="dialog" data-size={size} aria-labelledby={titleId} onClose={closeDialog}>
      <header className="flex-row">
        <div className="grow">
          <h2 id={titleId}>{title}</h2>
          {subtitle && (
            <p className="muted truncate" title={subtitle}>
              {subtitle}
            </p>
          )}
        </div>
        <IconButton icon="close" label={t('close')} onClick={closeDialog} />
      </header>
      {children}
    </dialog>
  )
}

type FormProps = { onSubmit?: () => void; footer: ReactNode; children: ReactNode }

/** The scrollable body and `footer` of a dialog, as a form that calls `onSubmit`. */
export function DialogForm({ onSubmit, footer, children }: FormProps) {
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault()
        onSubmit?.()
      }}
      // Prevent implicit submission on Enter, because submitting can start a job that consumes tokens.
      onKeyDown={(event) => event.key === 'Enter' && event.target instanceof HTMLInputElement && event.preventDefault()}
    >
      <div className="dialog-body stack">{children}</div>
      <footer className="flex-row">{footer}</footer>
    </form>
  )
}
