import { t } from '../locale/index.ts'
import { IconButton } from '../ui/Button.tsx'
import { Notice, Spinner } from '../ui/Notice.tsx'
import { dismissImport, useImportStore } from './importer.ts'

/** The progress, errors and notes of the latest import. */
export function ImportStatus() {
  const { busy, failures, notes } = useImportStore()
  if (busy) return <Spinner label={t('import.busy')} />
  if (!failures.length && !notes.length) return null
  return (
    <Notice
      tone={failures.length ? 'danger' : 'warning'}
      action={<IconButton icon="close" label={t('dismiss')} onClick={dismissImport} />}
    >
      {[...new Set([...failures, ...notes])].map((text) => (
        <p key={text}>{text}</p>
      ))}
    </Notice>
  )
}
