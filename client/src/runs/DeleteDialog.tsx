import { useMutation } from '@tanstack/react-query'
import { api, queryClient } from '../api/client.ts'
import { t } from '../locale/index.ts'
import { closeDialog, showComparison, useLabStore } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { ErrorNotice } from '../ui/Notice.tsx'

/** The confirmation dialog that deletes the run with ID `run`. */
export function DeleteDialog({ run, title }: { run: string; title: string }) {
  const deleteMutation = useMutation({
    mutationFn: () => api.DELETE('/runs/{run_id}', { params: { path: { run_id: run } } }),
    onSuccess() {
      const { a, b } = useLabStore.getState()
      showComparison(a === run ? null : a, b === run ? null : b)
      queryClient.removeQueries({ queryKey: ['store'], type: 'inactive' })
    },
  })
  const footer = (
    <>
      <Button onClick={closeDialog}>{t('cancel')}</Button>
      <Button type="submit" appearance="danger" disabled={deleteMutation.isPending}>
        {t('delete')}
      </Button>
    </>
  )
  return (
    <Dialog title={t('delete.title')} subtitle={title} size="small">
      <DialogForm footer={footer} onSubmit={deleteMutation.mutate}>
        <p>{t('delete.hint')}</p>
        <ErrorNotice error={deleteMutation.error} />
      </DialogForm>
    </Dialog>
  )
}
