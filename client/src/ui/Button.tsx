import type { ButtonHTMLAttributes } from 'react'
import { Icon, type IconName } from './Icon.tsx'

type Props = ButtonHTMLAttributes<HTMLButtonElement> & { appearance?: 'primary' | 'subtle' | 'danger'; icon?: IconName }

/** A button with an optional `icon`. `appearance` selects its style. */
export function Button({ appearance, icon, children, ...rest }: Props) {
  return (
    <button type="button" className="button" data-appearance={appearance} {...rest}>
      {icon && <Icon name={icon} />}
      {children}
    </button>
  )
}

/** An icon-only button. `label` is its accessible name and tooltip. */
export function IconButton({ label, ...rest }: Props & { icon: IconName; label: string }) {
  return <Button appearance="subtle" className="button square" aria-label={label} title={label} {...rest} />
}
