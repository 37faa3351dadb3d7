import {
  cloneElement,
  type InputHTMLAttributes,
  type ReactElement,
  type ReactNode,
  useEffect,
  useId,
  useState,
} from 'react'
import { renderInlineCode } from './labels.tsx'

const DEBOUNCE_MS = 200

/** Associates `label` and an optional `hint` with the form control in `children`. */
export function Field({ label, hint, children }: { label: string; hint?: string; children: ReactElement }) {
  const id = useId()
  return (
    <div className="field">
      <label htmlFor={id}>{label}</label>
      {cloneElement(children, { id, 'aria-describedby': hint && `${id}-hint` })}
      {hint && <small id={`${id}-hint`}>{renderInlineCode(hint)}</small>}
    </div>
  )
}

type InputProps = Omit<InputHTMLAttributes<HTMLInputElement>, 'value' | 'onChange'>

/** A numeric input. `onChange` receives `undefined` when the input is empty. */
export function NumberInput({
  value,
  onChange,
  ...rest
}: InputProps & { value?: number | null; onChange(value?: number): void }) {
  return (
    <input
      type="number"
      value={value ?? ''}
      onChange={({ target }) => onChange(target.value ? target.valueAsNumber : undefined)}
      {...rest}
    />
  )
}

/** A checkbox with `children` as its label. */
export function Checkbox({
  onChange,
  title,
  children,
  ...rest
}: InputProps & { onChange(checked: boolean): void; children: ReactNode }) {
  return (
    <label className="option-label" title={title}>
      <input type="checkbox" onChange={({ target }) => onChange(target.checked)} {...rest} />
      {children}
    </label>
  )
}

/** A search input. `label` is its accessible name and placeholder. */
export function SearchInput({
  label,
  value,
  onChange,
}: {
  label: string
  value: string
  onChange(value: string): void
}) {
  return (
    <input
      type="search"
      className="search"
      aria-label={label}
      placeholder={label}
      value={value}
      onChange={({ target }) => onChange(target.value)}
    />
  )
}

/** Returns a copy of `list` with `item` removed if it is present, or appended if it is not. */
export const toggleItem = <T,>(list: T[], item: T) =>
  list.includes(item) ? list.filter((element) => element !== item) : [...list, item]

/** Returns the debounced `value`, which must be JSON-serializable, and whether it equals the current `value`. */
export function useDebouncedValue<T>(value: T): [T, boolean] {
  const json = JSON.stringify(value)
  const [debouncedJson, setDebouncedJson] = useState(json)
  useEffect(() => {
    const timer = setTimeout(setDebouncedJson, DEBOUNCE_MS, json)
    return () => clearTimeout(timer)
  }, [json])
  return [JSON.parse(debouncedJson), debouncedJson === json]
}
