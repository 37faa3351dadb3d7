import { useQuery } from '@tanstack/react-query'
import { api, unwrapData } from '../api/client.ts'
import { createRunQuery } from '../api/queries.ts'
import type { Api } from '../api/types.ts'
import { getRunTitle } from '../compare/RunCard.tsx'
import { t } from '../locale/index.ts'
import { type ReplayTarget, usePersistedState } from '../state.ts'
import { Collapsible } from '../ui/Collapsible.tsx'
import { Dialog } from '../ui/Dialog.tsx'
import { Checkbox, Field, NumberInput, toggleItem } from '../ui/fields.tsx'
import { Notice, QueryResult } from '../ui/Notice.tsx'
import { BudgetFields } from './BudgetFields.tsx'
import {
  buildReplayRequest,
  createReplayDraft,
  DIRECTORY_KEY,
  getUsablePresets,
  isPresetUnavailable,
  type ReplayDraft,
  type ReplayMode,
} from './draft.ts'
import { JobForm } from './JobForm.tsx'
import { ModelPicker } from './ModelPicker.tsx'
import { StartStateFields } from './StartStateFields.tsx'

/** The form that configures and starts a replay of the run in `target`. */
export function ReplayDialog({ target }: { target: ReplayTarget }) {
  const baselineQuery = useQuery(createRunQuery(target.run))
  const catalogQuery = useQuery({ queryKey: ['catalog'], queryFn: () => unwrapData(api.GET('/catalog')) })
  return (
    <Dialog title={t('replay')} subtitle={baselineQuery.data && getRunTitle(baselineQuery.data)}>
      <QueryResult query={baselineQuery}>
        {(run) => (
          <QueryResult query={catalogQuery}>
            {(catalog) => <ReplayForm run={run} catalog={catalog} target={target} />}
          </QueryResult>
        )}
      </QueryResult>
    </Dialog>
  )
}

function ReplayForm({ run, catalog, target }: { run: Api['Run']; catalog: Api['Catalog']; target: ReplayTarget }) {
  const [draft, setDraft] = usePersistedState(
    `replay ${run.id} ${target.fromCall}`,
    createReplayDraft(run, catalog, target),
  )
  const updateDraft = (changes: Partial<ReplayDraft>) => setDraft({ ...draft, ...changes })
  const modes: ReplayMode[] = ['live', 'recorded-model', target.fromCall ? 'from-call' : 'from-step']
  const usesModel = draft.mode !== 'recorded-model'
  const needsDirectory = !draft[DIRECTORY_KEY] && (draft[DIRECTORY_KEY] === '' || !run.files.start)
  const validationMessage =
    usesModel && !draft.routes.length ? t('replay.needsModel') : needsDirectory ? t('replay.needsDirectory') : undefined
  const startState = (
    <StartStateFields
      directory={draft[DIRECTORY_KEY]}
      hasSnapshot={run.files.start !== null}
      sessionDirectory={run.replay?.copy.origin ?? run.session.cwd}
      onChange={(directory) => updateDraft({ [DIRECTORY_KEY]: directory })}
    />
  )
  return (
    <JobForm
      request={buildReplayRequest(draft, run, target)}
      validationMessage={validationMessage}
      onStarted={() => setDraft(undefined)}
    >
      {!run.files.start && startState}
      {draft.prompts.map((text, index) => (
        <Field
          key={index}
          label={draft.prompts.length > 1 ? t('replay.promptNumber', { n: index + 1 }) : t('prompt.title')}
        >
          <textarea
            required
            value={text}
            onChange={({ target }) => updateDraft({ prompts: draft.prompts.with(index, target.value) })}
          />
        </Field>
      ))}
      {usesModel && (
        <ModelPicker catalog={catalog} selectedRoutes={draft.routes} onChange={(routes) => updateDraft({ routes })} />
      )}
      <div className="fields">
        <Field label={t('replay.mode')} hint={t(`mode.${draft.mode}.hint`)}>
          <select value={draft.mode} onChange={({ target }) => updateDraft({ mode: target.value as ReplayMode })}>
            {modes.map((mode) => (
              <option key={mode} value={mode}>
                {t(`mode.${mode}`)}
              </option>
            ))}
          </select>
        </Field>
        {draft.mode === 'from-step' && (
          <Field label={t('replay.fromStep')}>
            <NumberInput required min={1} value={draft.fromStep} onChange={(fromStep) => updateDraft({ fromStep })} />
          </Field>
        )}
        <Field label={t('configuration.preset')}>
          <select value={draft.preset} onChange={({ target }) => updateDraft({ preset: target.value })}>
            {getUsablePresets(catalog).map(({ id, name }) => (
              <option key={id} value={id}>
                {name || id}
              </option>
            ))}
          </select>
        </Field>
      </div>
      {isPresetUnavailable(run, catalog) && (
        <Notice tone="warning">
          {t('replay.presetUnavailable', { preset: run.fingerprint.preset ?? 'standard' })}
        </Notice>
      )}
      <div className="fields">
        <Field label={t('replay.repeats')}>
          <NumberInput required min={1} value={draft.repeats} onChange={(repeats) => updateDraft({ repeats })} />
        </Field>
        <BudgetFields budget={draft.budget} onChange={(budget) => updateDraft({ budget })} />
      </div>
      {run.files.start && startState}
      <Collapsible summary={t('replay.advancedOptions')}>
        <AdvancedOptions run={run} draft={draft} updateDraft={updateDraft} />
      </Collapsible>
    </JobForm>
  )
}

function AdvancedOptions({
  run,
  draft,
  updateDraft,
}: {
  run: Api['Run']
  draft: ReplayDraft
  updateDraft(changes: Partial<ReplayDraft>): void
}) {
  const toolNames = [...new Set(run.trace.map((call) => call.name))].sort()
  return (
    <>
      <Field label={t('replay.systemPrompt')}>
        <textarea value={draft.systemPrompt} onChange={({ target }) => updateDraft({ systemPrompt: target.value })} />
      </Field>
      <Field label={t('replay.timeout')}>
        <NumberInput
          min={0}
          step="any"
          placeholder="20"
          value={draft.timeoutMinutes}
          onChange={(timeoutMinutes) => updateDraft({ timeoutMinutes })}
        />
      </Field>
      <Field label={t('replay.liveTools')} hint={t('replay.liveTools.hint')}>
        <input
          placeholder="mcp__docs__*"
          value={draft.liveTools ?? ''}
          onChange={({ target }) => updateDraft({ liveTools: target.value })}
        />
      </Field>
      {toolNames.length > 0 && (
        <fieldset className="field">
          <legend>{t('replay.recordedTools')}</legend>
          <div className="flex-row wrap">
            {toolNames.map((name) => (
              <Checkbox
                key={name}
                checked={draft.recordedTools.includes(name)}
                onChange={() => updateDraft({ recordedTools: toggleItem(draft.recordedTools, name) })}
              >
                <code>{name}</code>
              </Checkbox>
            ))}
          </div>
        </fieldset>
      )}
    </>
  )
}
