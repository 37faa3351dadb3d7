import { useState } from 'react'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Checkbox, SearchInput, toggleItem } from '../ui/fields.tsx'
import { Notice, WarningNotes } from '../ui/Notice.tsx'
import { formatRouteKey, getEffortOptions } from './draft.ts'

const MIN_MODELS_FOR_SEARCH = 8

/** A checkbox for each model and effort in `catalog`. `selectedRoutes` contains route keys. */
export function ModelPicker({
  catalog,
  selectedRoutes,
  onChange,
}: {
  catalog: Api['Catalog']
  selectedRoutes: string[]
  onChange(routes: string[]): void
}) {
  const [search, setSearch] = useState('')
  const models = catalog.groups.flatMap((provider) => provider.models.map((model) => ({ provider, model })))
  const matchingModels = models.filter(({ provider, model }) =>
    `${provider.id}/${model.id} ${model.name}`.toLowerCase().includes(search.toLowerCase()),
  )
  return (
    <fieldset className="field">
      <legend>{t('replay.models')}</legend>
      {models.length >= MIN_MODELS_FOR_SEARCH && (
        <SearchInput label={t('replay.searchModels')} value={search} onChange={setSearch} />
      )}
      {!models.length && <Notice tone="warning">{t('replay.noModels')}</Notice>}
      <WarningNotes notes={catalog.failures.map(({ id, message }) => `${id}: ${message}`)} />
      {matchingModels.length > 0 && (
        <div className="card models">
          {matchingModels.map(({ provider, model }) => (
            <div key={`${provider.id}/${model.id}`} className="flex-row">
              <span className="grow truncate" title={`${provider.id}/${model.id}`}>
                {model.name || model.id} <span className="muted small">{provider.name || provider.id}</span>
              </span>
              {getEffortOptions(model).map((effort) => {
                const route = formatRouteKey(provider.id, model.id, effort)
                return (
                  <Checkbox
                    key={effort}
                    aria-label={route}
                    checked={selectedRoutes.includes(route)}
                    onChange={() => onChange(toggleItem(selectedRoutes, route))}
                  >
                    {effort === 'default' ? t('replay.defaultEffort') : effort}
                  </Checkbox>
                )
              })}
            </div>
          ))}
        </div>
      )}
    </fieldset>
  )
}
