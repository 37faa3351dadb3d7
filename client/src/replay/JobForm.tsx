import { keepPreviousData, useMutation, useQuery } from '@tanstack/react-query'
import type { ReactNode } from 'react'
import { api, unwrapData } from '../api/client.ts'
import type { Api } from '../api/types.ts'
import { formatCompactNumber, formatDuration } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { closeDialog, useLabStore } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { DialogForm } from '../ui/Dialog.tsx'
import { useDebouncedValue } from '../ui/fields.tsx'
import { ErrorNotice, FaultNotice, WarningNotes } from '../ui/Notice.tsx'

type Props = {
  request: Api['ReplayRequest']
  /** Describes the missing required input. Undefined if the form is complete. */
  validationMessage?: string
  onStarted?(): void
  children: ReactNode
}

/** Displays the cost estimate or validation error for `request`, and starts the job on submit. */
export function JobForm({ request, validationMessage, onStarted, children }: Props) {
  const [[body, wasInvalid], isUpToDate] = useDebouncedValue([request, Boolean(validationMessage)] as const)
  const healthQuery = useQuery({ queryKey: ['health'], queryFn: () => unwrapData(api.GET('/health')) })
  const estimateQuery = useQuery({
    queryKey: ['estimate', body],
    queryFn: () => unwrapData(api.POST('/estimate', { body })),
    enabled: !wasInvalid,
    placeholderData: keepPreviousData,
  })
  const startMutation = useMutation({
    mutationFn: () => unwrapData(api.POST('/jobs', { body: request })),
    onSuccess(job) {
      useLabStore.setState({ watched: job.id, dialog: null })
      onStarted?.()
    },
  })
  // The button uses aria-disabled, not disabled, so that clicking it still blurs and commits the directory input.
  const isBlocked = Boolean(validationMessage) || startMutation.isPending || (isUpToDate && estimateQuery.isError)
  const estimate = validationMessage ? undefined : estimateQuery.data
  const footer = (
    <div className="stack grow">
      <ErrorNotice error={validationMessage ? null : (estimateQuery.error ?? startMutation.error)} />
      {!estimateQuery.error && <FaultNotice fault={healthQuery.data?.sandbox} />}
      <WarningNotes notes={estimate?.notes ?? []} />
      <div className="flex-row">
        <output
          className="grow muted"
          aria-busy={!isUpToDate || estimateQuery.isFetching}
          title={t('replay.estimateHint')}
        >
          {validationMessage ??
            (estimate &&
              t('replay.estimate', {
                n: estimate.trials,
                tokens: formatCompactNumber(estimate.tokens),
                time: formatDuration(estimate.durationMs),
              }))}
        </output>
        <Button onClick={closeDialog}>{t('cancel')}</Button>
        <Button type="submit" appearance="primary" icon="play" aria-disabled={isBlocked}>
          {t('replay.start')}
        </Button>
      </div>
    </div>
  )
  return (
    <DialogForm footer={footer} onSubmit={() => isBlocked || startMutation.mutate()}>
      {children}
    </DialogForm>
  )
}
