import { useState } from 'react'
import { t } from '../locale/index.ts'
import { Button } from '../ui/Button.tsx'
import { Field } from '../ui/fields.tsx'
import { Notice } from '../ui/Notice.tsx'

type Props = {
  /** The start directory, or `undefined` for the baseline's snapshot. */
  directory: string | undefined
  hasSnapshot: boolean
  sessionDirectory?: string | null
  onChange(directory: string | undefined): void
}

/** The inputs that select a replay's start state: the baseline's snapshot or a `directory`. */
export function StartStateFields({ directory, hasSnapshot, sessionDirectory, onChange }: Props) {
  // An estimate scans the entire directory, so the path is committed only on blur or Enter.
  const [inputValue, setInputValue] = useState<string>()
  function commitPath(path: string) {
    onChange(path.trim())
    setInputValue(undefined)
  }
  const usesDirectory = directory !== undefined || !hasSnapshot
  return (
    <>
      <Field label={t('startState.title')}>
        <select
          value={usesDirectory ? 'directory' : 'snapshot'}
          onChange={({ target }) => onChange(target.value === 'directory' ? '' : undefined)}
        >
          <option value="snapshot" disabled={!hasSnapshot}>
            {t('startState.snapshot')}
          </option>
          <option value="directory">{t('startState.directory')}</option>
        </select>
      </Field>
      {usesDirectory && (
        <>
          <div className="flex-row align-end">
            <Field label={t('startState.path')}>
              <input
                required
                className="mono"
                value={inputValue ?? directory ?? ''}
                onChange={({ target }) => setInputValue(target.value)}
                onBlur={({ target }) => commitPath(target.value)}
                onKeyDown={({ key, currentTarget }) => key === 'Enter' && commitPath(currentTarget.value)}
              />
            </Field>
            {sessionDirectory && (
              <Button title={sessionDirectory} onClick={() => commitPath(sessionDirectory)}>
                {t('startState.useSessionDirectory')}
              </Button>
            )}
          </div>
          {!directory && (
            <Notice tone="warning">
              {!hasSnapshot && t('startState.noSnapshot')} {t('startState.warning')}
            </Notice>
          )}
        </>
      )}
    </>
  )
}
