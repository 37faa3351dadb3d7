import { type DragEvent, type ReactNode, useState } from 'react'
import { t } from '../locale/index.ts'
import { useLabStore } from '../state.ts'
import { importFiles } from './importer.ts'

/** A container that imports the files dropped on `children`. */
export function DropZone({ children }: { children: ReactNode }) {
  const [isDragOver, setIsDragOver] = useState(false)

  function handleDragEvent(event: DragEvent) {
    if (!event.dataTransfer.types.includes('Files')) return
    event.preventDefault()
    // Otherwise DSH would handle the file as a message attachment.
    event.stopPropagation()
    setIsDragOver(event.type === 'dragenter' || event.type === 'dragover')
    if (event.type !== 'drop') return
    const { dialog } = useLabStore.getState()
    importFiles(event.dataTransfer.files, dialog && 'side' in dialog ? dialog.side : undefined)
  }

  return (
    <section
      className="drop-zone"
      aria-label={t('name')}
      onDragEnter={handleDragEvent}
      onDragOver={handleDragEvent}
      onDragLeave={handleDragEvent}
      onDrop={handleDragEvent}
    >
      {children}
      {isDragOver && <div className="drop-hint">{t('import.drop')}</div>}
    </section>
  )
}
