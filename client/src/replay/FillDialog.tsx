import { useState } from 'react'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import type { FillTarget } from '../state.ts'
import { Dialog } from '../ui/Dialog.tsx'
import { Checkbox, Field, NumberInput, toggleItem } from '../ui/fields.tsx'
import { IncrementalList } from '../ui/Pagination.tsx'
import { addDefaultPreset } from '../variants.ts'
import { BudgetFields } from './BudgetFields.tsx'
import { JobForm } from './JobForm.tsx'
import { StartStateFields } from './StartStateFields.tsx'

/** The form that starts a job for the tasks and variants in `target`. */
export function FillDialog({ target: { tasks, variants } }: { target: FillTarget }) {
  const [selectedVariants, setSelectedVariants] = useState(variants)
  const [selectedTasks, setSelectedTasks] = useState(tasks.map((task) => task.key))
  const [repeats, setRepeats] = useState<number | undefined>(1)
  const [budget, setBudget] = useState<Api['Budget']>({})
  const [directory, setDirectory] = useState<string>()
  const request = {
    tasks: selectedTasks,
    variants: selectedVariants.map(addDefaultPreset),
    repeats,
    budget,
    workspace: directory || undefined,
  }
  const validationMessage = !selectedVariants.length
    ? t('replay.needsModel')
    : !selectedTasks.length
      ? t('fill.needsTask')
      : directory === ''
        ? t('replay.needsDirectory')
        : undefined
  return (
    <Dialog
      title={t('fill.title', { n: selectedTasks.length })}
      subtitle={tasks.length === 1 ? tasks[0]?.title : undefined}
    >
      <JobForm request={request} validationMessage={validationMessage}>
        <fieldset className="field">
          <legend>{t('fill.variants')}</legend>
          {variants.map((variant) => (
            <Checkbox
              key={variant}
              checked={selectedVariants.includes(variant)}
              onChange={() => setSelectedVariants(toggleItem(selectedVariants, variant))}
            >
              <code className="truncate" title={variant}>
                {variant}
              </code>
            </Checkbox>
          ))}
        </fieldset>
        <div className="fields">
          <Field label={t('replay.repeats')}>
            <NumberInput required min={1} value={repeats} onChange={setRepeats} />
          </Field>
          <BudgetFields budget={budget} onChange={setBudget} />
        </div>
        {tasks.length === 1 ? (
          <StartStateFields directory={directory} hasSnapshot onChange={setDirectory} />
        ) : (
          <fieldset className="field">
            <legend>{t('fill.tasks')}</legend>
            <small>{t('fill.tasksHint')}</small>
            <IncrementalList items={tasks} batchSize={100}>
              {({ key, title, run }) => (
                <Checkbox
                  key={key}
                  checked={selectedTasks.includes(key)}
                  onChange={() => setSelectedTasks(toggleItem(selectedTasks, key))}
                >
                  <span className="truncate grow">{title}</span>

                  <code className="muted no-shrink">{run}</code>
                </Checkbox>
              )}
            </IncrementalList>
          </fieldset>
        )}
      </JobForm>
    </Dialog>
  )
}
